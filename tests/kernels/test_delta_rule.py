import jax
import numpy as np
import pytest

from jaxllm.kernels.delta_rule import _invert_unit_lower_triangular


@pytest.mark.parametrize("size", [5, 64])
def test_a_cpu_inverts_without_lapack_which_can_hang(size):
    # Entries near 1 come from nearly parallel keys.
    system = np.random.default_rng(0).uniform(0.8, 1, (2, size, size)).astype(np.float32)
    compiled = jax.jit(_invert_unit_lower_triangular).lower(system).compile()
    assert "trsm" not in compiled.as_text()
    expected = np.linalg.inv(np.tril(system, -1) + np.eye(size))
    np.testing.assert_allclose(compiled(system), expected, atol=1e-5)
