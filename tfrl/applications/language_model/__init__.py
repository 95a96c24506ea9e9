"""A word-level GRU language model.

In shapes, B counts sentences, T tokens, H hidden units, and V the words of the vocabulary.
"""
