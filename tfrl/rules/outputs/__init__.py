"""What a run writes: rules, predictions and results."""
