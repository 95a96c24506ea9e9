"""Smaller systems on the core, each a tool of its own."""
