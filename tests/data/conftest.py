from functools import partial

import pytest

from tests.data.support import write_input_file


@pytest.fixture
def write_file(tmp_path):
    """`write_input_file` in the test's temporary directory."""
    return partial(write_input_file, tmp_path)
