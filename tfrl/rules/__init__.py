"""Neural-LP and DRUM: chain rules learnt from a knowledge graph, and answers with proofs.

`readers` and `dataset` load a graph. `model` maps queries to attention, which `train` fits
through `propagation`. `scores` turns attention into scores without TensorFlow, for `ranking`,
`rules` and the `reasoner` that `ask` uses. `run` describes the folder that holds all of it.

As in the original, *operator* r leads from a triple's tail to its head, and R + r leads back.
*Query* r asks for the head of relation r, and R + r for its tail. A *question* is a query and a
start entity, and a *link* is a question with one answer. A *topic* is what a query asks about: a
relation or, with --query_is_language, a question in words, which has no inverse.

Shapes: E entities, R relations, K = 2R operators, Q distinct queries, B questions, H hops (the most
atoms in a rule), L components (DRUM's rank), N nodes (a question with an entity that it reached).
"""
