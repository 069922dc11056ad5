"""A mock of an H100 on the CPU, whose cuDNN calls compute what they are documented to."""

import dataclasses
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo

from jaxllm.kernels import autotune
from jaxllm.kernels.attention.dispatch import AttentionKernel
from jaxllm.parallel.accelerators import ACCELERATORS, Topology


def emulate_cudnn_attention(
    q, k, v, *, q_seqlen, kv_seqlen, q_offsets=None, sliding_window_length=None, **options
):
    """Computes cuDNN's padded and packed attention from the lengths and offsets alone."""
    if options["mask_type"] == fused_attention_stablehlo.MaskType.PADDING:
        assert options["qkv_layout"] == "BNTH"
        assert q.shape[2] % 2 == 0
        output = jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2) for x in (q, k, v)),
            query_seq_lengths=q_seqlen,
            key_value_seq_lengths=kv_seqlen,
            scale=options["scale"],
        )
        return output.swapaxes(1, 2)
    assert q.shape[1] % 2 == 0
    positions = jnp.arange(q.shape[1])[None, :, None]
    offsets = q_offsets[:, None, :-1]
    in_segment = (offsets >= 0) & (positions >= offsets) & (positions < offsets + q_seqlen[:, None])
    output = AttentionKernel()(q, k, v, in_segment.argmax(-1), sliding_window_length)
    return output * in_segment.any(-1)[:, :, None, None]


def isolate_autotuning(monkeypatch):
    """Gives the autotuner empty caches, as in a new process, until the end of the test."""
    for name in ("_rank_kernels", "_verify_at_shape"):
        monkeypatch.setattr(autotune, name, cache(getattr(autotune, name).__wrapped__))


def mock_cudnn(monkeypatch):
    attend_with_xla = partial(jax.nn.dot_product_attention, implementation="xla")

    def ignore_implementation(*arguments, implementation=None, **options):
        return attend_with_xla(*arguments, **options)

    monkeypatch.setattr(fused_attention_stablehlo, "dot_product_attention", emulate_cudnn_attention)
    monkeypatch.setattr(jax.nn, "dot_product_attention", ignore_implementation)
    isolate_autotuning(monkeypatch)


def mock_h100(monkeypatch, seconds_by_kind=None):
    """`seconds_by_kind` replaces the measured time of each attention kernel."""
    mock_cudnn(monkeypatch)
    get_local_topology = Topology.from_local_devices
    seconds_by_kind = seconds_by_kind or {"cudnn-packed": 1, "cudnn-masked": 2, "reference": 3}
    monkeypatch.setattr(
        Topology,
        "from_local_devices",
        lambda: dataclasses.replace(get_local_topology(), accelerator=ACCELERATORS["h100"]),
    )
    monkeypatch.setattr(
        autotune, "time_kernel", lambda operation, kernel, shape: seconds_by_kind[kernel.kind]
    )
