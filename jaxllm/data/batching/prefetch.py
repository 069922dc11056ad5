"""Builds batches ahead of the step that needs them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grain


@contextmanager
def prefetch_batches[T](load_batch: Callable[[int], T], steps: range) -> Iterator[Iterator[T]]:
    """Yields an iterator over `load_batch(step)` that is filled by a background thread.

    Args:
        load_batch: A pure function of the step, so the iterator has no state to checkpoint.
        steps: The consecutive steps to load.
    """
    if not steps:
        yield iter(())
        return
    # Building a batch holds the GIL, so more threads would only take it from the training loop.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    dataset = grain.MapDataset.range(steps.start, steps.stop).map(load_batch)
    iterator = iter(dataset.to_iter_dataset(options))
    try:
        yield iterator
    finally:
        iterator.close()
