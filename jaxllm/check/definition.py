"""What a check is."""

from collections.abc import Callable
from typing import NamedTuple

Measurements = dict[str, float | str | None]


class Check(NamedTuple):
    name: str
    run: Callable[[], Measurements]  # must be picklable; it raises to fail


class CheckFailed(Exception):
    """A check ran to its end and got a wrong result."""


def require(condition: bool, failure_message: str) -> None:
    if not condition:
        raise CheckFailed(failure_message)
