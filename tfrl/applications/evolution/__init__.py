"""Multifactorial evolution of small programs that play Gymnasium and Atari tasks."""
