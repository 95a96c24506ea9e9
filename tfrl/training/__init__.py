"""The training core that every system shares: the loop, run folders, checkpoints and devices."""
