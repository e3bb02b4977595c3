"""Helpers that know nothing of models: devices, containers, and rows in blocks."""
