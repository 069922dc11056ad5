"""Tokenizes the sources of a run into token stores, and splits off validation data."""
