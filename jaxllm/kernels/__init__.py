"""Fast kernels. `registry.py` pairs them with their reference implementations."""
