"""`neural-lp`: the controller, its step and its epochs. Only this part needs TensorFlow."""
