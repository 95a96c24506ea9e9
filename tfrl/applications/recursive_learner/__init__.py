"""A controller that solves arithmetic by composing learned modules (Chang et al. 2019)."""
