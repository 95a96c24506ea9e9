"""Corpora, the word tokenizer, vocabularies, batches, and metrics of summaries."""
