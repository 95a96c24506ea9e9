"""What every run needs: a folder, checkpoints, metrics, progress, signals and devices."""
