"""The experiments of the LLBoost paper, and their controls."""
