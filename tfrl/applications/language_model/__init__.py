"""A word-level GRU language model. Shapes: B sentences, T steps, H units, V words."""
