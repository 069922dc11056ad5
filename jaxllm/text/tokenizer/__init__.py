"""Trains, loads and runs tokenizers."""
