"""`jaxllm train`."""

import typer

from jaxllm.cli.common import AsJson, ConfigArguments, load_config, print_result
from jaxllm.cli.plugins import Plugins

app = typer.Typer()


@app.command()
def train(
    arguments: ConfigArguments = None, plugins: Plugins = None, as_json: AsJson = False
) -> None:
    """Train a model. Run the same command again to resume.

    \b
    jaxllm train quickstart
    jaxllm train data.train=book.txt out=runs/book
    jaxllm train 124m 'data.train=corpus/*.jsonl.gz' out=runs/124m
    """
    config = load_config(arguments)
    from jaxllm.parallel import hosts
    from jaxllm.trainer import Trainer

    final_metrics = Trainer(config).train()
    if hosts.get_host_index() == 0:
        print_result(final_metrics, as_json)
