"""Runs `-m MODULE` or `-c CODE` with JAX's process indices in the reverse of the coordinator's.

A TPU's runtime numbers the hosts by their position in the slice, whatever their `process_id`.
"""

import runpy
import sys

from jax._src import distributed
from jax._src.lib import xla_client

if __name__ == "__main__":
    make_client = xla_client.make_cpu_client

    def make_reversed_client(*arguments, node_id, **options):
        reversed_node_id = distributed.global_state.num_processes - 1 - node_id
        return make_client(*arguments, node_id=reversed_node_id, **options)

    xla_client.make_cpu_client = make_reversed_client
    _, option, program, *arguments = sys.argv
    sys.argv = [program, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})
