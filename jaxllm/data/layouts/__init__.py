"""Arranges the documents of a token store into sequences."""
