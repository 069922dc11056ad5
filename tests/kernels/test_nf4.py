import jax
import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb

from jaxllm.kernels import nf4


# The weights of one scale lie within a column for the first shape, and span columns for the others.
@pytest.mark.parametrize("shape", [(128, 24), (48, 80), (24, 5)], ids=str)
def test_a_matrix_is_rounded_as_bitsandbytes_rounds_it(shape):
    matrix = np.random.default_rng(0).standard_t(3, shape).astype(np.float32)
    matrix[:, :3] = 0
    quantized = bnb.quantize_4bit(torch.tensor(matrix.T.copy()), blocksize=64, quant_type="nf4")
    expected = bnb.dequantize_4bit(*quantized).T
    packed = jax.jit(nf4.pack)(matrix)
    assert packed.shape == nf4.get_packed_shape(shape)
    np.testing.assert_array_equal(jax.jit(nf4.unpack, static_argnums=1)(packed, shape[0]), expected)
