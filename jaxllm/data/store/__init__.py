"""The token store and its cache."""
