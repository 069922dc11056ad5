"""An ordered parallel map with bounded lookahead, on local processes or a Ray cluster."""

import logging
import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from jaxllm.errors import UserError, make_missing_extra_error

_PENDING_TASKS_PER_WORKER = 4  # so that one slow task does not leave the other workers idle


class Workers(NamedTuple):
    """A pool of `size` workers. `submit` returns a future, and `wait` returns its result."""

    size: int
    submit: Callable[[Callable[[Any], Any], Any], Any]
    wait: Callable[[Any], Any]

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Applies `function` to each item in parallel. A task's exception is re-raised here.

        Args:
            function: It is pickled for each task, so it should load large data from a file, under
                `functools.cache`. It must be idempotent, because Ray retries tasks of a dead node.
            items: The inputs, which are consumed lazily.

        Yields:
            The results, in the order of `items`.
        """
        futures: deque[Any] = deque()
        for item in items:
            futures.append(self.submit(function, item))
            if len(futures) >= _PENDING_TASKS_PER_WORKER * self.size:
                yield self.wait(futures.popleft())
        while futures:
            yield self.wait(futures.popleft())


@contextmanager
def open_workers(count: int | None = None, ray: str | None = None) -> Iterator[Workers]:
    """Opens a pool of workers.

    Args:
        count: The number of workers. The default is one for each core. A single local worker runs
            its tasks in the calling process.
        ray: The address of a Ray cluster to use instead of local processes.

    Raises:
        UserError: Ray is unreachable, or a worker process died.
    """
    if ray:
        yield from _connect_to_ray(ray, count)
    elif count == 1:
        yield Workers(1, submit=partial, wait=operator.call)
    else:
        yield from _start_process_pool(count)


def _start_process_pool(count: int | None) -> Iterator[Workers]:
    # Unlike multiprocessing, loky neither forks JAX's threads nor reruns the user's script.
    import loky

    count = count or loky.cpu_count()
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(
        count, initializer=exit_with_parent, initargs=(os.getpid(),), env=environment
    )
    try:
        yield Workers(count, pool.submit, lambda future: future.result())
    except loky.BrokenProcessPool:
        raise UserError(
            "A worker process died, most likely out of memory. Run again with fewer workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def exit_with_parent(parent_pid: int) -> None:
    """Makes this process exit when its parent does, so that a killed job leaves no orphans."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _connect_to_ray(address: str, count: int | None) -> Iterator[Workers]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise make_missing_extra_error("ray", "--ray") from None

    def get_result(object_ref: Any) -> Any:
        try:
            return ray.get(object_ref)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error

    was_connected = ray.is_initialized()
    if not was_connected:
        try:
            # Worker logs would go to standard output, which is reserved for results.
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise UserError(
                f"Cannot reach Ray at {address}: {error} Give the address of its head node."
            ) from None
    try:
        task: Any = ray.remote(scheduling_strategy="SPREAD")(lambda function, item: function(item))
        count = count or max(1, int(ray.cluster_resources().get("CPU", 1)))
        yield Workers(count, task.remote, get_result)
    finally:
        if not was_connected:
            ray.shutdown()
