"""`jaxllm check`: tests the kernels, the objectives and the speed on this host's devices."""
