"""The eval job, and `compare`."""
