"""What the package's top level offers. docs/api.md shows each in use."""
