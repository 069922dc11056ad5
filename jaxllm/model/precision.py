"""The number types that a model computes in, and the state that they carry between steps."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxllm.kernels import fp8
from jaxllm.kernels.weight import Gradient, Weight

_AMAX_HISTORY_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Precision:
    name: str
    dtype: Any

    @contextmanager
    def enter_tracing(self, mesh: Mesh) -> Iterator[None]:
        """Sets the mesh and the matmul precision. By default, accelerators round float32 inputs."""
        matmul_precision = "highest" if self.dtype == jnp.float32 else None
        with jax.set_mesh(mesh), jax.default_matmul_precision(matmul_precision):
            yield

    def init_state(self, matrices: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the state before the first step, keyed by the names of `matrices`."""
        return {}

    def prepare_weight(self, weight: Weight, state: Array | None, is_head: bool) -> Weight:
        """Converts a weight for the matmuls of one step.

        Args:
            weight: The weight in the compute type.
            state: Its entry in the precision's state, if it has one.
            is_head: Whether it is the LM head.
        """
        return weight

    def update_state(
        self, state: dict[str, Array], gradients: Mapping[str, Gradient]
    ) -> dict[str, Array]:
        return state


class Fp8(Precision):
    """Trains with fp8 matmuls for the layers' matrices and the LM head.

    The state is each matrix's amax history, `[..., history, 2]`, for its input and its cotangent.
    """

    def init_state(self, matrices: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: jnp.zeros((*matrix.shape[:-2], _AMAX_HISTORY_LENGTH, 2))
            for name, matrix in matrices.items()
        }

    def prepare_weight(self, weight: Weight, state: Array | None, is_head: bool) -> Weight:
        if state is None and not is_head:
            return weight
        amax = None if state is None else state.max(-2)
        placeholder = weight.grad_placeholder._replace(amax=jax.tree.map(jnp.zeros_like, amax))
        operand = fp8.quantize_operand(weight, amax)
        return dataclasses.replace(weight, grad_placeholder=placeholder, fp8=operand)

    def update_state(
        self, state: dict[str, Array], gradients: Mapping[str, Gradient]
    ) -> dict[str, Array]:
        new_state = {}
        for name, history in state.items():
            amax = gradients[name].amax
            assert amax is not None
            new_state[name] = jnp.concatenate([history[..., 1:, :], amax[..., None, :]], -2)
        return new_state


FLOAT32 = Precision("float32", jnp.float32)
BFLOAT16 = Precision("bfloat16", jnp.bfloat16)
FP8 = Fp8("fp8", jnp.bfloat16)
PRECISIONS = {precision.name: precision for precision in (FLOAT32, BFLOAT16, FP8)}
