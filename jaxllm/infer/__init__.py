"""Runs a trained model: sampling, scoring and benchmarks."""
