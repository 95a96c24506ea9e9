"""A controller that solves arithmetic by composing learnt modules (Chang et al. 2019)."""
