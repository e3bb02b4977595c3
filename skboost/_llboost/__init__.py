"""LLBoost: search the orthogonal complement of a head's training features."""
