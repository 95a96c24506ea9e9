"""Layers and operations that the models share, written so that XLA compiles them well."""
