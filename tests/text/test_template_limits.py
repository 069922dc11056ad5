import gc
import time

import pytest

from jaxllm.errors import UserError
from jaxllm.text.chat import template


def spend_cpu_time():
    end_time = time.thread_time() + 0.3
    while time.thread_time() < end_time:
        pass


class SlowCycle:
    """Only the garbage collector can free it, and that takes a while."""

    def __init__(self):
        self.reference = self

    def __del__(self):
        spend_cpu_time()


def collect_slowly():
    SlowCycle()
    gc.collect()


def test_garbage_collection_does_not_count_towards_the_time_limit(monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    source = "{% set _ = pause() %}{% for letter in 'ab' %}{{ letter }}{% endfor %}"
    assert template.render_template(source, pause=collect_slowly) == "ab"
    with pytest.raises(UserError, match=r"takes over 0\.2 seconds"):
        template.render_template(source, pause=spend_cpu_time)
