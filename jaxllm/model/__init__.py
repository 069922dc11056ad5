"""The decoder, its layers and parameters, and the model families."""
