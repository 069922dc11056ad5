"""`jaxllm plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxllm.cli.common import AsJson, ConfigArguments, load_config, print_json
from jaxllm.cli.plugins import PluginSources, import_plugins, make_plugin_option

app = typer.Typer()

_GIB = 2**30
_EXACT_MEMORY_COMPONENTS = ("weights", "gradients", "optimizer", "frozen")


def _select_cpu_and_import_plugins(context: typer.Context, sources: PluginSources) -> PluginSources:
    """Selects the CPU, with or without plugins, as a local GPU may be busy or of another type.

    This precedes the import, because a plugin that creates an array initializes the backend.
    """
    import jax

    jax.config.update("jax_platforms", "cpu")
    return import_plugins(context, sources)


@app.command()
def plan(
    arguments: ConfigArguments = None,
    hardware: Annotated[
        str, typer.Option(help="As in h100x8, a100x4, v5e-256, v5p-128 or v6e-64.")
    ] = "h100x8",
    mfu: Annotated[float, typer.Option(help="The assumed fraction of the peak FLOP/s.")] = 0.4,
    compile_step: Annotated[
        bool, typer.Option("--compile", help="Compile the step. GPUs need the cuda extra.")
    ] = False,
    hlo_path: Annotated[
        Path | None,
        typer.Option("--hlo", metavar="FILE", help="Compile, and write the optimized HLO here."),
    ] = None,
    plugins: Annotated[PluginSources, make_plugin_option(_select_cpu_and_import_plugins)] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's size, memory and time. Needs no accelerator and no weights.

    \b
    jaxllm plan llama-8b --hardware v5p-128
    jaxllm plan llama-1b --hardware h100x8 --compile
    """
    config = load_config(arguments)
    from jaxllm.scaling.plan import plan_run

    result = plan_run(config, hardware, mfu, compile_step or hlo_path is not None, hlo_path)
    if as_json:
        print_json(result)
    else:
        print(_format_plan(result))


def _format_plan(plan: dict[str, Any]) -> str:
    lines = [
        f"Model     {_format_model(plan)}",
        f"Run       {_format_run_length(plan)}",
        f"Layout    {_format_layout(plan)}",
        f"Kernel    {_format_kernels(plan)}",
        f"Time      {_format_time(plan)}",
        f"Memory    {_format_memory_summary(plan)}",
    ]
    for component, size_bytes in plan["memory"].items():
        if size_bytes:
            label = component.replace("_", " ")
            method = _get_memory_method(plan, component)
            lines.append(f"  {label:20}{size_bytes / _GIB:9.2f} GiB  {method}")
    if plan["collectives"]:
        lines.append("Traffic   the arrays in each device's collectives, per step")
        for collective, size_bytes in plan["collectives"].items():
            lines.append(f"  {collective:34}{size_bytes / 1e9:9.2f} GB")
    lines += [f"Assumed   {assumption}" for assumption in plan["assumed"]]
    return "\n".join(lines)


def _format_model(plan: dict[str, Any]) -> str:
    size = f"{plan['parameters']:,} parameters"
    if plan["active_parameters"] < plan["parameters"]:
        size += f", {plan['active_parameters']:,} active"
    return f"{size}; compute-optimal: {plan['compute_optimal_tokens']:,} tokens"


def _format_run_length(plan: dict[str, Any]) -> str:
    step_shape = f"steps of {plan['batch_size']:,} sequences x {plan['seq_len']:,}"
    if not plan["tokens"]:
        return step_shape
    return (
        f"{plan['tokens']:,} tokens in {plan['steps']:,} {step_shape}; "
        f"{plan['training_flops']:.3g} FLOPs"
    )


def _format_layout(plan: dict[str, Any]) -> str:
    mesh = " ".join(f"mesh.{axis}={size}" for axis, size in plan["mesh"].items())
    return f"{mesh} train.micro_batch_size={plan['micro_batch_size']} train.remat={plan['remat']}"


def _format_kernels(plan: dict[str, Any]) -> str:
    kernels = f"{plan['kernel']} attention"
    if plan["grouped_matmul"]:
        kernels += f", {plan['grouped_matmul']} experts"
    layer_loop = "scanned" if plan["scan_layers"] else "unrolled"
    return f"{kernels}, layers {layer_loop}"


def _format_time(plan: dict[str, Any]) -> str:
    if not plan["tokens_per_s"]:
        return "is mostly spent on sampling, which a plan cannot estimate"
    if plan["hours"]:
        estimate = f"{plan['hours']:,.2f} hours"
    else:
        estimate = f"{plan['tokens_per_s']:,.0f} tokens/s"
    device_noun = "devices" if plan["devices"] > 1 else "device"
    estimate += f" on {plan['hardware']} ({plan['devices']:,} {device_noun})"
    estimate += f" at {plan['mfu']:.0%} MFU"
    if plan["precision"] == "fp8":
        estimate += " in bf16, and a fifth faster in fp8"
    return estimate


def _format_memory_summary(plan: dict[str, Any]) -> str:
    if plan["fits"]:
        verdict = "It fits" if plan["memory_verified"] else "It should fit"
    else:
        verdict = "It does not fit" if plan["memory_verified"] else "It does not seem to fit"
        verdict += f": {plan['advice']}"
    return f"on each device, of a usable {plan['memory_limit'] / _GIB:.1f} GiB. {verdict}."


def _get_memory_method(plan: dict[str, Any], component: str) -> str:
    """Returns how the size of `component` was determined."""
    if component in _EXACT_MEMORY_COMPONENTS:
        return "exact"
    if component == "total" and plan["memory_verified"]:
        return "by the compiler, with cuDNN's scratch"
    return "estimate"
