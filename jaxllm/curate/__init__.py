"""Extracts, filters and deduplicates raw crawls, without JAX. The entry point is `job.py`."""

from importlib.util import find_spec

from jaxllm.errors import make_missing_extra_error

if not all(map(find_spec, ("fastwarc", "isal", "pycld2", "pypdfium2", "rensa", "resiliparse"))):
    raise make_missing_extra_error("curate", "Curation")
