"""Uses tfrl's critic from another program, for a problem that is not text.

A lock has three dials with three positions each, and the only reward is 1 for opening it. This
program starts `tfrl critic-server`, sends it random attempts, and reads the code off its Q-values.
The client needs no TensorFlow: all learning happens in the server's process.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tfrl

CODE = (2, 0, 1)
DIALS, POSITIONS = len(CODE), 3
# An episode has one step for each dial. Its candidate actions are that dial's positions.
SCHEMA = tfrl.Schema(
    "lock", state_width=DIALS, max_steps=DIALS, candidates=POSITIONS, action_count=POSITIONS
)
ACTIONS = np.tile(np.arange(POSITIONS), (1, DIALS, 1))  # [episodes, steps, candidates]


@contextlib.contextmanager
def critic_server(folder: Path) -> Iterator[str]:
    """Runs a server on a free loopback port while the block runs, and gives its address."""
    flags = [f"--log_root={folder}", "--exp_name=lock", "--port=0"]
    address_file = folder / "lock" / "dqn" / "address"
    with subprocess.Popen([sys.executable, "-m", "tfrl", "critic-server", *flags]) as server:
        try:
            while not address_file.exists():
                if server.poll() is not None:
                    sys.exit("The critic server did not start.")
                time.sleep(0.1)
            yield address_file.read_text().strip()
        finally:
            server.terminate()  # It saves the critic, and then exits.


def random_attempts(rng: np.random.Generator, count: int) -> tfrl.Episodes:
    """Returns episodes that set each dial at random.

    A state is the one-hot number of the next dial, or all zeros once an earlier dial is wrong.
    """
    taken = rng.integers(POSITIONS, size=(count, DIALS))
    is_right_so_far = np.logical_and.accumulate(taken == CODE, axis=1)
    can_open = np.insert(is_right_so_far[:, :-1], 0, True, axis=1)
    rewards = np.zeros((count, DIALS))
    rewards[:, -1] = is_right_so_far[:, -1]
    return tfrl.Episodes(
        states=np.where(can_open[..., None], np.eye(DIALS), 0.0),
        actions=ACTIONS.repeat(count, axis=0),
        lengths=np.full(count, DIALS),
        taken=taken,
        rewards=rewards,
    )


def main() -> None:
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        critic_server(Path(folder)) as address,
        contextlib.closing(tfrl.CriticClient(address, SCHEMA)) as critic,
    ):
        for _ in range(60):
            critic.add(random_attempts(rng, 64))  # This waits if the server's learner is behind.
        q = critic.estimate(tfrl.Episodes(states=np.eye(DIALS)[None], actions=ACTIONS)).q[0]

    for dial, values in enumerate(q, 1):
        print(f"Dial {dial}: Q = {values.round(2)}")
    print(f"The code is {q.argmax(axis=1)}.")


if __name__ == "__main__":
    main()
