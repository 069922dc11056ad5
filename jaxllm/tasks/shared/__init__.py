"""Base classes and batch preparers that several objectives share."""
