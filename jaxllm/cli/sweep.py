"""`jaxllm sweep`."""

import typer

from jaxllm.cli.common import AsJson, ConfigArguments, print_json, split_config_arguments
from jaxllm.cli.plugins import Plugins

app = typer.Typer()


@app.command()
def sweep(
    arguments: ConfigArguments = None, plugins: Plugins = None, as_json: AsJson = False
) -> None:
    """Train a grid of runs, or runs at FLOP budgets, and fit a scaling law. Run it again to resume.

    \b
    jaxllm sweep quickstart 'sweep.grid.optimizer.lr=[1e-3, 3e-3, 1e-2]' out=sweeps/lr
    jaxllm sweep 10m data.train=corpus 'sweep.budgets=[1e15, 3e15, 1e16]' \\
        sweep.target=1e18 out=sweeps/size
    """
    from jaxllm.config.sweep import load_sweep

    source, overrides = split_config_arguments(arguments)
    config, sweep_config = load_sweep(source, *overrides)
    from jaxllm.scaling.report import format_findings
    from jaxllm.scaling.sweep import run_sweep

    summary = run_sweep(config, sweep_config)
    if as_json:
        print_json(summary)
    else:
        print("\n".join(format_findings(summary)))
