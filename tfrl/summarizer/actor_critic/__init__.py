"""The summarizer's side of the critic: `step.py` is the training step."""
