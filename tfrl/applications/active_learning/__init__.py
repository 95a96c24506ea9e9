"""Learning which sequences are worth labelling for a CRF tagger."""
