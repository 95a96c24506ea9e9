"""The Double DQN critic: its networks, its learner and its client. It knows nothing of text.

Shapes: B episodes, T steps, K candidate actions per step.
"""
