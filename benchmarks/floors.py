"""A unit of time that travels between machines: a step's matrix work at the machine's full rate."""

import math
import os
import subprocess
import sys
from typing import Any, NamedTuple

_SIDE = 2048


class Weights(NamedTuple):
    """How many are multiplied for each article word, each summary word, or each pair of them."""

    encoder: float
    decoder_loop: float
    beside_loop: float  # With the gradients of the loop's kernels.
    attention: float
    output: float


class Size(NamedTuple):
    vocab_size: int
    hidden_dim: int
    emb_dim: int
    max_enc_steps: int
    max_dec_steps: int
    optimizer: str
    batch_size: int = 16

    @property
    def flags(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def weights(self) -> Weights:
        width, emb = self.hidden_dim, self.emb_dim
        lstm = (emb + width) * 4 * width
        square = (2 * width) ** 2  # Attention's keys, or its query.
        recurrent = lstm + square + 2 * width * emb
        return Weights(
            encoder=2 * lstm + square,
            decoder_loop=recurrent * 2 / 3,
            beside_loop=recurrent / 3 + emb * emb + 3 * width * width,
            attention=4 * width,
            output=width * self.vocab_size,
        )

    @property
    def gflop(self) -> float:
        """Of an MLE step: two per weight that is multiplied, and twice that again backward."""
        source, target = self.max_enc_steps, self.max_dec_steps
        uses = source, target, target, source * target, target
        return 6 * self.batch_size * sum(map(math.prod, zip(uses, self.weights, strict=True))) / 1e9


SIZES = {
    "SMALL": Size(5_000, 128, 64, 100, 15, "adam"),
    "PAPER": Size(50_000, 256, 128, 400, 100, "adagrad"),
}


def matrix_rate() -> float:
    """GFLOP/s on all cores, with OpenBLAS's AVX2 kernel whatever the processor has."""
    program = (
        f"import numpy, timeit; x = numpy.random.rand({_SIDE}, {_SIDE}).astype('f');"
        "print(min(timeit.repeat(lambda: x @ x, number=1, repeat=12)))"
    )
    environment = os.environ | {"OPENBLAS_CORETYPE": "Haswell"}
    seconds = subprocess.check_output([sys.executable, "-c", program], env=environment)
    return 2 * _SIDE**3 / float(seconds) / 1e9
