"""DQN, PPO and IMPALA for Gymnasium environments.

Networks learn in TensorFlow and act in NumPy, where one observation costs microseconds.
Shapes: B environments or unrolls, T steps, O observed numbers, A actions or action dimensions.
"""
