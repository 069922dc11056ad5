"""Selects the sequences of each step's batch."""
