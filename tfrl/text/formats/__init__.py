"""One reader for each way in which people store pairs of texts."""
