"""A correction in a kernel's feature space, for a model of any kind."""
