"""Corpora, the tokenizer, vocabularies, batches and ROUGE."""
