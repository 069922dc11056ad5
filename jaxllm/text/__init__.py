"""Files, records, tokenizers and chat templates. This package does not import JAX."""
