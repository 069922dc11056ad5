"""Real processes that form a cluster on loopback, each with simulated CPU devices."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import NamedTuple

STDOUT = 0
STDERR = 1


class HostResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


class Hosts:
    def __init__(self, processes, log_files):
        self.processes = processes
        self._log_files = log_files

    def wait_until(self, condition, timeout_seconds=300):
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert all(process.poll() is None for process in self.processes), self.read_output()
            assert time.monotonic() < deadline, self.read_output()
            time.sleep(0.01)

    def read_output(self, host_index=0, stream=STDERR):
        return os.pread(self._log_files[host_index][stream].fileno(), 1 << 24, 0).decode()

    def wait(self, timeout_seconds=600):
        results = []
        for host_index, process in enumerate(self.processes):
            status = process.wait(timeout_seconds)
            stdout = self.read_output(host_index, STDOUT)
            results.append(HostResult(status, stdout, self.read_output(host_index, STDERR)))
        return results


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_hosts(
    command, count=2, devices=1, get_arguments=lambda _: [], env=lambda _: {}, swapped=True
):
    """Starts a cluster, and kills its processes on exit.

    Args:
        command: a Python command line. Each host appends its `cluster` settings to it.
        count: the number of hosts.
        devices: the number of simulated devices on each host.
        get_arguments: maps a host's index to its additional arguments.
        env: maps a host's index to its additional environment variables.
        swapped: whether to reverse JAX's process indices, with `tests.swapped`.

    Yields:
        The running `Hosts`.
    """
    if swapped:
        command = [command[0], "-m", "tests.swapped", *command[1:]]
    coordinator = f"127.0.0.1:{_find_free_port()}"
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    processes = []
    log_files = []
    with ExitStack() as stack:
        for index in range(count):
            stdout = stack.enter_context(TemporaryFile())
            stderr = stack.enter_context(TemporaryFile())
            cluster = f"coordinator: '{coordinator}', num_processes: {count}, process_id: {index}"
            arguments = [*map(str, command), f"cluster={{{cluster}}}", *get_arguments(index)]
            process = subprocess.Popen(
                arguments, stdout=stdout, stderr=stderr, env=environment | env(index)
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
            log_files.append((stdout, stderr))
        yield Hosts(processes, log_files)


def run_hosts(command, status=0, **options):
    """Runs `start_hosts` to completion, and asserts that every host exits with `status`."""
    with start_hosts(command, **options) as hosts:
        results = hosts.wait()
    stderr_tails = [result.stderr[-3000:] for result in results]
    assert [result.status for result in results] == [status] * len(results), stderr_tails
    return results
