import itertools

import pytest

from jaxllm.curate.job import curate
from tests.curate.planted import read_documents
from tests.support import write_jsonl


@pytest.fixture
def run_curation(tmp_path):
    """Curates a list of texts or a path. Returns the kept and removed records and the summary."""
    run_indices = itertools.count()

    def curate_source(source, **settings):
        output_directory = tmp_path / f"out{next(run_indices)}"
        if isinstance(source, list):
            source = write_jsonl(output_directory.with_suffix(".jsonl"), source)
        summary = curate(source, output_directory, settings, workers=1)
        kept = read_documents(output_directory / "kept")
        removed = read_documents(output_directory / "removed")
        return kept, removed, summary

    return curate_source
