"""Multiplies each group of consecutive tokens by that group's matrix.

The cost grows with the number of tokens, not with the number of matrices. There are three kernels:

- `tokamax` is that library's Mosaic kernel. It has a weight gradient on Hopper, and on TPUs from
  v5e on.
- `ragged-dot` is XLA's. On a GPU it is a dense product, unless it is compiled with
  `runtime.get_compiler_options`.
- `tiled` is a loop in JAX. It suits a CPU, where XLA has only the dense product.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.matmul import contract, sum_outer_products
from jaxllm.kernels.tokamax_logging import silence_tokamax_warnings
from jaxllm.parallel.accelerators import Accelerator

GroupedMatmulKernel = Literal["tiled", "tokamax", "ragged-dot"]
TokenFeatures = Float[Array, "tokens features"]
Matrices = Float[Array, "groups fan_in fan_out"]
GroupSizes = Int[Array, " groups"]
_MIN_TOKAMAX_TILE_SIZE = 128
_MAX_TOKAMAX_TPU_TILE_SIZE = 1024
_FORWARD_DIMENSIONS = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_INPUT_GRADIENT_DIMENSIONS = jax.lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
_WEIGHT_GRADIENT_DIMENSIONS = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
_MIN_MULTITHREADED_MULTIPLICATIONS = 1 << 24  # XLA runs a smaller matmul on one CPU core


def list_grouped_matmul_kernels(accelerator: Accelerator, dtype: Any) -> list[GroupedMatmulKernel]:
    """Lists the kernels that support `dtype` on `accelerator`.

    Returns:
        The candidates, the likely fastest first. The last runs on every device.
    """
    is_tpu = accelerator.platform == "tpu"
    if dtype != jnp.bfloat16 or not (is_tpu or accelerator.capability >= 8):
        return ["tiled"]
    has_tokamax_kernel = accelerator.capability == 9 or (is_tpu and accelerator.kind != "TPU v4")
    if has_tokamax_kernel and find_spec("tokamax"):
        return ["tokamax", "ragged-dot", "tiled"]
    return ["ragged-dot", "tiled"]


def multiply_reference(x: TokenFeatures, matrices: Matrices, sizes: GroupSizes) -> TokenFeatures:
    """The reference implementation of `grouped_matmul`: a masked dense product."""
    ends = jnp.cumsum(sizes)
    token_indices = jnp.arange(len(x))[:, None]
    membership = (ends - sizes <= token_indices) & (token_indices < ends)
    return jnp.einsum("tg,ti,gio->to", membership.astype(x.dtype), x, matrices)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    kind: GroupedMatmulKernel, x: TokenFeatures, matrices: Matrices, sizes: GroupSizes
) -> TokenFeatures:
    """Multiplies the tokens of group `g` by `matrices[g]`.

    Args:
        kind: the kernel.
        x: the tokens, sorted by group, [tokens, fan_in].
        matrices: [groups, fan_in, fan_out]. Their gradient is accumulated in float32.
        sizes: the number of tokens in each group, [groups].

    Returns:
        [tokens, fan_out] in the dtype of `x`. Tokens after the last group give zeros.
    """
    return _run_forward(kind, x, matrices, sizes)[0]


def _run_forward(
    kind: GroupedMatmulKernel, x: TokenFeatures, matrices: Matrices, sizes: GroupSizes
) -> tuple[TokenFeatures, Any]:
    cast_matrices = matrices.astype(x.dtype)
    output = _multiply_groups(kind, x, cast_matrices, sizes)
    dtype_marker = jnp.zeros((), matrices.dtype)  # residuals must be arrays
    return output, (x, cast_matrices, sizes, dtype_marker)


def _run_backward(
    kind: GroupedMatmulKernel, residuals: Any, cotangent: TokenFeatures
) -> tuple[TokenFeatures, Matrices, None]:
    x, cast_matrices, sizes, dtype_marker = residuals
    d_x = _multiply_groups(kind, cotangent, cast_matrices, sizes, transposed=True)
    d_matrices = _compute_weight_gradients(kind, x, cotangent, sizes)
    return d_x, d_matrices.astype(dtype_marker.dtype), None


grouped_matmul.defvjp(_run_forward, _run_backward)


@partial(jax.jit, static_argnames=("kind", "transposed"))  # all layers share one trace
def _multiply_groups(
    kind: GroupedMatmulKernel,
    x: TokenFeatures,
    matrices: Matrices,
    sizes: GroupSizes,
    transposed: bool = False,
) -> TokenFeatures:
    if kind != "tiled":
        dimensions = _INPUT_GRADIENT_DIMENSIONS if transposed else _FORWARD_DIMENSIONS
        y = _run_ragged_dot(kind, _pad_to_tiles(kind, x), matrices, sizes, dimensions, x.dtype)
        in_group = jnp.arange(len(x))[:, None] < sizes.sum()
        return jnp.where(in_group, y[: len(x)], 0)  # the kernels leave other tokens unwritten

    if transposed:
        matrices = matrices.mT

    def multiply_tile(y: TokenFeatures, group: Array, start: Array, mask: Array) -> TokenFeatures:
        x_tile = jax.lax.dynamic_slice_in_dim(x, start, len(mask))
        y_tile = contract("ti,io->to", x_tile, matrices[group])
        y_tile = jnp.where(mask, y_tile, jax.lax.dynamic_slice_in_dim(y, start, len(mask)))
        return jax.lax.dynamic_update_slice_in_dim(y, y_tile, start, 0)

    tiling = _Tiling.from_sizes(len(x), sizes, matrices[0].size)
    if tiling.batched_token_count:
        y = tiling.scatter_prefixes(contract("gti,gio->gto", tiling.gather_prefixes(x), matrices))
    else:
        y = jnp.zeros((len(x), matrices.shape[-1]), x.dtype)
    return tiling.fold_tiles(multiply_tile, y)


@partial(jax.jit, static_argnames="kind")
def _compute_weight_gradients(
    kind: GroupedMatmulKernel, x: TokenFeatures, cotangent: TokenFeatures, sizes: GroupSizes
) -> Matrices:
    if kind != "tiled":
        padded_x = _pad_to_tiles(kind, x)
        padded_cotangent = _pad_to_tiles(kind, cotangent)
        gradients = _run_ragged_dot(
            kind, padded_x, padded_cotangent, sizes, _WEIGHT_GRADIENT_DIMENSIONS, jnp.float32
        )
        return jnp.where(sizes[:, None, None] > 0, gradients, 0)

    def add_tile(gradients: Matrices, group: Array, start: Array, mask: Array) -> Matrices:
        x_tile = jax.lax.dynamic_slice_in_dim(x, start, len(mask))
        cotangent_tile = jax.lax.dynamic_slice_in_dim(cotangent, start, len(mask))
        tile_gradient = sum_outer_products(jnp.where(mask, x_tile, 0), cotangent_tile)
        return gradients.at[group].add(tile_gradient)

    fan_in = x.shape[1]
    fan_out = cotangent.shape[1]
    tiling = _Tiling.from_sizes(len(x), sizes, fan_in * fan_out)
    if tiling.batched_token_count:
        prefixes = (tiling.gather_prefixes(x), tiling.gather_prefixes(cotangent))
        gradients = jax.vmap(sum_outer_products)(*prefixes)
    else:
        gradients = jnp.zeros((len(sizes), fan_in, fan_out))
    return tiling.fold_tiles(add_tile, gradients)


class _Tiling(NamedTuple):
    """One batched matmul takes `batched_token_count` tokens of each group. A loop tiles the rest.

    A CPU runs a small tile on one core and a loop sequentially, but a batched matmul in parallel.
    """

    token_count: int
    sizes: GroupSizes
    starts: GroupSizes
    tile_size: int
    batched_token_count: int

    @classmethod
    def from_sizes(cls, token_count: int, sizes: GroupSizes, matrix_size: int) -> Self:
        mean_size = token_count // len(sizes)
        rounded_size = 1 << (mean_size - 1).bit_length()
        # On average, half of each group's last tile is wasted.
        tile_size = min(token_count, 512, max(8, min(rounded_size, 64), rounded_size // 8))
        starts = jnp.cumsum(sizes) - sizes
        is_single_threaded = tile_size * matrix_size < _MIN_MULTITHREADED_MULTIPLICATIONS
        if tile_size < mean_size and is_single_threaded:
            return cls(token_count, sizes, starts, tile_size // 2, batched_token_count=mean_size)
        return cls(token_count, sizes, starts, tile_size, batched_token_count=0)

    def gather_prefixes(self, x: TokenFeatures) -> Float[Array, "groups prefix features"]:
        """A group of fewer than `batched_token_count` tokens is padded with zeros."""
        offsets = jnp.arange(self.batched_token_count)
        in_group = (offsets < self.sizes[:, None])[..., None]
        return jnp.where(in_group, x.at[self.starts[:, None] + offsets].get(mode="clip"), 0)

    def scatter_prefixes(self, y: Float[Array, "groups prefix features"]) -> TokenFeatures:
        """Inverts `gather_prefixes`. Tokens outside the prefixes are zeros."""
        groups = (jnp.arange(self.token_count)[:, None] >= self.starts[1:]).sum(1)
        offsets = jnp.arange(self.token_count) - self.starts[groups]
        in_prefix = (offsets < self.batched_token_count)[:, None]
        return jnp.where(in_prefix, y.at[groups, offsets].get(mode="clip"), 0)

    def fold_tiles(self, update: Callable[..., Array], initial: Array) -> Array:
        """Loops over the tiles that follow the prefixes.

        Args:
            update: `(result, group, start, mask)` to the next result. `start` is the tile's first
                token, and `mask`, [tile_size, 1], selects the tokens that it must compute.
            initial: the result before the first tile.
        """
        tile_counts = -(-jnp.maximum(self.sizes - self.batched_token_count, 0) // self.tile_size)
        group_ends = self.starts + self.sizes
        tile_indices = jnp.arange(self.token_count // self.tile_size + len(tile_counts))
        cumulative_counts = jnp.cumsum(tile_counts)
        groups = (tile_indices[:, None] >= cumulative_counts[:-1]).sum(1)
        prefix_ends = self.starts[groups] + self.batched_token_count
        indices_in_group = tile_indices - (cumulative_counts - tile_counts)[groups]
        tile_starts = prefix_ends + indices_in_group * self.tile_size

        def process_tile(index: Array, result: Array) -> Array:
            start = jnp.minimum(tile_starts[index], self.token_count - self.tile_size)
            tokens = start + jnp.arange(self.tile_size)[:, None]
            mask = (tile_starts[index] <= tokens) & (tokens < group_ends[groups[index]])
            return update(result, groups[index], start, mask)

        return jax.lax.fori_loop(0, cumulative_counts[-1], process_tile, initial)


def _pad_to_tiles(kind: GroupedMatmulKernel, x: TokenFeatures) -> TokenFeatures:
    """Appends zeros, because tokamax needs a token count that is a multiple of its tile size.

    On a TPU its tile starts at `min(len(x), 1024)` tokens and is halved until it fits, so every
    half must divide the token count too.
    """
    if kind != "tokamax":
        return x
    tile_size = _MIN_TOKAMAX_TILE_SIZE
    if jax.default_backend() == "tpu":
        next_power_of_two = 1 << (len(x) - 1).bit_length()
        tile_size = min(max(next_power_of_two, tile_size), _MAX_TOKAMAX_TPU_TILE_SIZE)
    return jnp.pad(x, [(0, -len(x) % tile_size), (0, 0)])


def _run_ragged_dot(
    kind: GroupedMatmulKernel,
    lhs: Array,
    rhs: Array,
    sizes: GroupSizes,
    dimensions: jax.lax.RaggedDotDimensionNumbers,
    dtype: Any,
) -> Array:
    if kind == "ragged-dot":
        return jax.lax.ragged_dot_general(lhs, rhs, sizes, dimensions, preferred_element_type=dtype)
    silence_tokamax_warnings()
    tokamax = import_module("tokamax")  # the import takes seconds
    # Without `implementation`, tokamax would fall back to the dense product.
    return tokamax.ragged_dot_general(
        lhs, rhs, sizes, dimensions, preferred_element_type=dtype, implementation="mosaic"
    )
