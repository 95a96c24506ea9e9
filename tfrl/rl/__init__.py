"""The mathematics and data structures of reinforcement learning, free of models and files."""
