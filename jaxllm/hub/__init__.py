"""Import and export of models in the formats of other tools, and the loader of a MODEL."""
