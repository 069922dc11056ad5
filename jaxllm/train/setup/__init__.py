"""Resolves a config into a run's data, sizes and length."""
