"""The flags and files of other tools, which tfrl reads and writes too."""
