"""From a controller's attention to entities' scores and ranks."""
