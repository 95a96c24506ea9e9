"""Neural-LP and DRUM: rules learned from a knowledge graph, and answers with proofs.

`readers` and `dataset` load a graph. `model` maps queries to attention over chain rules, and to
weights for the rules with constants that `constants` finds. `train` fits it through `propagation`,
with settings that `auto` may choose. `scores` turns the model's outputs into scores without
TensorFlow, for `ranking`, `export` and the `reasoner` that `ask` uses. `rule_sets` answers by a
file of rules instead. `run` describes the folder that holds all of it.

As in the original, *operator* r leads from a triple's tail to its head, and R + r leads back.
*Query* r asks for the head of relation r, and R + r for its tail. A *question* is a query and a
start entity, and a *link* is a question with one answer. A *topic* is what a query asks about: a
relation or, with --query_is_language, a question in words, which has no inverse.

Shapes: E entities, R relations, K = 2R operators, Q distinct queries, B questions, H hops (the most
atoms in a rule), L components (DRUM's rank), N nodes (a question with an entity that it reached).
"""
