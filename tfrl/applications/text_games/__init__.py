"""An actor-critic agent for TextWorld's cooking games (Adolphs and Hofmann 2020)."""
