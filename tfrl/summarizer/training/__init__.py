"""`train`: its start, its loop, and the ways to take up earlier weights."""
