import itertools
import os
import time

import pytest

from jaxllm.errors import UserError
from jaxllm.workers import open_workers


@pytest.mark.parametrize("count", [1, 2])
def test_results_are_ordered_and_items_are_consumed_lazily(count):
    def compute_square(value):
        if value % 3 == 0:
            time.sleep(0.02)
        if value < 0:
            raise UserError("negative")
        return value * value

    with open_workers(count) as workers:
        items = itertools.count()
        actual = list(itertools.islice(workers.map(compute_square, items), 12))
        assert actual == [value * value for value in range(12)]
        assert next(items) < 25
        with pytest.raises(UserError, match=r"^negative$"):
            list(workers.map(compute_square, [1, -1]))


def test_a_dead_worker_is_reported():
    with pytest.raises(UserError, match="worker process died"), open_workers(2) as workers:
        list(workers.map(os._exit, [1]))
