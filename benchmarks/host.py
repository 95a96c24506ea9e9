"""How many MLE steps a second the host can feed to a fast accelerator, at the PAPER size.

The compiled step is replaced by a pause. Batching, logging and the training loop are the real ones.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from floors import SIZES
from speed import made_up_dataset, training_step
from tfrl.training.devices import start_tensorflow

_STEPS = 500


def stand_in(pause: float) -> Any:
    """Returns a `make_train_step` whose step takes the batch, reads every variable and waits."""
    import tensorflow as tf

    from tfrl.training.compiling import compiled

    def make_train_step(loss_fn: Any, parallel: Any, optimizer: Any, max_norm: float) -> Any:
        @compiled
        def touch(inputs: Any) -> Any:
            variables = [*parallel.variables, *optimizer.variables]
            total = tf.add_n([tf.cast(tf.reshape(x, [-1])[0], tf.float32) for x in variables])
            return dict.fromkeys(("loss", "coverage_loss", "total_loss", "gradient_norm"), total)

        def step(inputs: Any) -> Any:
            metrics = touch(inputs)
            time.sleep(pause)
            return metrics

        return step

    return make_train_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--milliseconds", nargs="+", type=float, default=[0, 10])
    options = parser.parse_args()
    start_tensorflow()
    with tempfile.TemporaryDirectory() as scratch:
        data = made_up_dataset(Path(scratch, "PAPER"), SIZES["PAPER"])
        flags = SIZES["PAPER"].flags | {"data_path": str(data), "log_root": scratch}
        for pause in options.milliseconds:
            with mock.patch("tfrl.summarizer.objectives.make_train_step", stand_in(pause / 1000)):
                seconds = training_step(**flags, exp_name=str(pause), max_iter=_STEPS)
            print(f"With a step of {pause:g} ms on the card: {1 / seconds:.0f} steps a second.")


if __name__ == "__main__":
    main()
