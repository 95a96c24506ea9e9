"""Reading users' files within limits, and writing tfrl's own so that they survive a crash."""
