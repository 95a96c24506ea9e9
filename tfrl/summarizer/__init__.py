"""The pointer-generator summarizer.

Shapes: B articles, N hypotheses per article, S source steps, T target steps, K candidate words,
V vocabulary, E embedding width, H hidden width.
"""
