"""The network: encoder, decoder and their options."""
