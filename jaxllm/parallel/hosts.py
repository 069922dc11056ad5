"""Collective calls between the hosts of one run. On a single host they are ordinary calls.

Messages go through the coordinator's key-value store, not through the devices. So a host may wait
for hours, any thread may take part, and no message is queued behind a training step.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jax._src.distributed import global_state  # the store has no public name

from jaxllm.errors import TrainingError, UserError

_MAX_POLL_SECONDS = 0.5
_is_single_host_scope = ContextVar("is_single_host_scope", default=False)
_exchange_counts: Counter[str] = Counter()  # by topic


def count_hosts() -> int:
    """Returns the number of hosts, which is 1 within `run_on_primary_and_broadcast`."""
    return 1 if _is_single_host_scope.get() else global_state.num_processes


def get_host_index() -> int:
    return global_state.process_id


def run_and_all_gather[T](function: Callable[[], T], topic: str = "main") -> list[T]:
    """Runs `function` on every host. If it raises on one host, all hosts raise.

    Args:
        function: its result must be serializable as JSON.
        topic: all hosts must make the calls of one topic in the same order, so each thread needs a
            separate topic.

    Returns:
        The results, in the order of the hosts.
    """
    if count_hosts() == 1:
        return [function()]
    try:
        result = function()
    except Exception as error:
        is_expected = isinstance(error, UserError | TrainingError)
        description = str(error) if is_expected else repr(error)
        _exchange({"error": description, "is_user_error": isinstance(error, UserError)}, topic)
        raise
    messages = _exchange({"result": result}, topic)
    for host_index, message in enumerate(messages):
        if "error" in message:
            error_type = UserError if message["is_user_error"] else TrainingError
            raise error_type(f"On host {host_index}: {message['error']}")
    return [message["result"] for message in messages]


def run_on_primary_and_broadcast[T](function: Callable[[], T], topic: str = "main") -> T:
    """Runs `function` on host 0 as if that were the only host. The others wait for its result."""

    def run_on_primary() -> Any:
        token = _is_single_host_scope.set(True)
        try:
            return function() if get_host_index() == 0 else None
        finally:
            _is_single_host_scope.reset(token)

    return run_and_all_gather(run_on_primary, topic)[0]


def _exchange(message: Any, topic: str) -> list[Any]:
    """Posts `message`, and waits for the messages of all hosts."""
    client = global_state.client
    assert client is not None
    start_time = time.monotonic()
    exchange_index = _exchange_counts[topic]
    _exchange_counts[topic] += 1
    prefix = f"jaxllm/{topic}/{exchange_index}/"
    client.key_value_set(f"{prefix}{get_host_index():06}", json.dumps(message))
    # It polls, because a barrier would need a timeout and would ignore Ctrl-C.
    while len(entries := client.key_value_dir_get(prefix)) < count_hosts():
        time.sleep(min((time.monotonic() - start_time) / 4, _MAX_POLL_SECONDS))
    if exchange_index > 0 and get_host_index() == 0:
        # Every host that has posted in this exchange has read the previous one.
        client.key_value_delete(f"jaxllm/{topic}/{exchange_index - 1}/")
    return [json.loads(text) for _, text in sorted(entries)]
