"""Reinforcement learning for text and reasoning. Every module below this one is private."""
