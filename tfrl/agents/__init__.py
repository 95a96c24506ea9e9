"""DQN, PPO and IMPALA for Gymnasium environments.

The networks learn in TensorFlow and act in NumPy, where one observation costs microseconds.
In shapes, B counts environments or unrolls, T steps, O the numbers in an observation, A the
policy's outputs, and D the dimensions of a continuous or `MultiDiscrete` action.
"""
