"""Parses files into records, and extracts their text, token ids and labels."""
