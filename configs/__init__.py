"""Recipes: COMMAND/NAME.cfg is the absl flag file that `tfrl COMMAND --config=NAME` reads."""
