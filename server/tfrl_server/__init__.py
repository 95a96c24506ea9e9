"""The critic's server process, which `tfrl critic-server` runs. Start reading at `serving`."""
