"""Neural-LP and DRUM: chain rules learnt from a knowledge graph, and answers with proofs.

Shapes: E entities, R relations, K = 2R operators, Q distinct queries, B questions, H hops (a rule's
most atoms), L components (DRUM's rank), N nodes (a question with an entity that it reached).

As in the original, operator r leads from a triple's tail to its head, and R + r back. A *question*
is a query and a start entity; query r asks for the head, and R + r for the tail.
"""
