"""The summary of the protected rows, and what is left to search."""
