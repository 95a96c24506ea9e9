"""The summarizer: a pointer-generator or a pretrained Transformer, its training and its use.

Shapes: B articles, N hypotheses per article, S source steps, T target steps, K candidate words,
V vocabulary, E embedding width, H hidden width.
"""
