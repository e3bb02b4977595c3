"""The LLBoost paper's random search."""
