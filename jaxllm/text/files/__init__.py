"""Finds and opens files: on disk, in archives, in buckets and on the Hugging Face hub."""
