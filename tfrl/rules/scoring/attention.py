"""What a trained controller says about each query. Scores, rules and proofs need nothing else.

One recurrence covers both architectures. From u_0, the start entity, each component computes

    z_t     = sum over s <= t of memories[t, s] * u_s
    u_{t+1} = normalised(sum over k of operators[t, k] * M_k z_t)

and the score is the components' sum of z_H. Operator K is the identity. Neural-LP has one component
and never uses the identity; DRUM always reads the newest memory.
"""

from typing import NamedTuple

import numpy as np

from tfrl.rules.data.graph import Floats, Ints


class Attention(NamedTuple):
    operators: Floats  # [Q, L, H, K + 1]
    memories: Floats  # [Q, H + 1, H + 1]

    @property
    def components(self) -> int:
        return int(self.operators.shape[1])

    @property
    def hops(self) -> int:
        return int(self.operators.shape[2])

    @staticmethod
    def everywhere(queries: int, hops: int, operators: int) -> "Attention":
        """Gives every path a positive weight."""
        return Attention(
            np.broadcast_to(1.0, (queries, 1, hops, operators + 1)),
            np.broadcast_to(np.eye(hops + 1), (queries, hops + 1, hops + 1)),
        )

    def weigh(self, queries: Ints, bodies: Ints, normalisers: Floats) -> Floats:
        """What one path with each body adds to a score, over all the ways to spell the body.

        queries: [P]; bodies: [P, atoms]; normalisers: [P, L, H] -> [P].
        """
        count, atoms = bodies.shape
        components = np.arange(self.components)[:, None]
        # A memory holds the weight of each prefix of the body: [P, L, atoms + 1].
        memories = [np.zeros((count, self.components, atoms + 1))]
        memories[0][..., 0] = 1

        def read(step: int) -> Floats:
            shares = self.memories[queries, step].T[..., None, None]
            return np.asarray(sum(s * u for s, u in zip(shares, memories, strict=False)))

        for hop in range(self.hops):
            before, table = read(hop), self.operators[:, :, hop]
            steps = table[queries[:, None, None], components, bodies[:, None]]
            after = before * table[queries, :, -1:]
            after[..., 1:] += before[..., :-1] * steps
            memories.append(after / normalisers[..., hop, None])
        return np.asarray(read(self.hops)[..., -1].sum(1))

    def mirrored(self) -> "Attention":
        """Gives each query's paths the weights that its inverse query gives them, walked backwards.

        Without normalising, the recurrence is linear, and this is its transpose.
        """
        queries, relations = len(self.operators), self.operators.shape[-1] // 2
        opposite = np.roll(np.arange(queries), queries // 2)
        inverses = [*np.roll(np.arange(2 * relations), relations), -1]
        return Attention(
            self.operators[opposite, :, ::-1][..., inverses],
            self.memories[opposite, ::-1, ::-1].swapaxes(1, 2),
        )
