"""A model that gains trees, and the writers that give it back in its own kind."""
