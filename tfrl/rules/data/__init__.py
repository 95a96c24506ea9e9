"""From users' files to a graph with splits."""
