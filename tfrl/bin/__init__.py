"""One binary per command: the only code that reads flags or prints."""
