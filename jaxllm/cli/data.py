"""`jaxllm data` and `jaxllm cache`."""

from typing import Annotated, Any

import typer

from jaxllm.cli.common import AsJson, ConfigArguments, load_config, print_json, print_result
from jaxllm.cli.plugins import Plugins

app = typer.Typer(help="Build the token store, and inspect batches.", no_args_is_help=True)
cache_app = typer.Typer()

# For each kind of cache entry, the description of one that has no token count.
_CACHE_KIND_DESCRIPTIONS = {
    "stores": "incomplete",
    "tokenizers": "a tokenizer",
    "records": "records",
    "compiled": "compiled steps",
}


@app.command("prepare")
def prepare_data(
    arguments: ConfigArguments = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tokenize on this Ray cluster.")
    ] = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train the tokenizer and build the token store, so that training starts immediately."""
    from jaxllm.data.prepare.dataset_format import PLAIN_TEXT

    config = load_config(arguments)
    if config.init or config.resume_from or "objective" in config.given():
        # These modules import JAX, which the preparation of plain text does not need.
        from jaxllm.hub.init import open_init_source
        from jaxllm.tasks import get_objective

        init_source = open_init_source(config)
        config = init_source.config
        dataset_format = get_objective(config).dataset_format
        corpus = init_source.prepare_corpus(dataset_format, ray)
    else:
        from jaxllm.data.prepare.corpus import prepare_corpus

        dataset_format = PLAIN_TEXT
        corpus = prepare_corpus(config, ray=ray)
    if dataset_format == PLAIN_TEXT:
        corpus.prepare_validation_split(config.data)
    print_result(corpus.summarize(), as_json)


@app.command("show")
def show_batch(
    arguments: ConfigArguments = None,
    step: Annotated[int, typer.Option(help="The step number, from 1.")] = 1,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Print the batch of one step, one line per document, with the replies or labels marked."""
    config = load_config(arguments)
    from rich.console import Console

    from jaxllm.data.batching.show import describe_batch
    from jaxllm.trainer import Trainer

    trainer = Trainer(config)
    batch = trainer.batch(step)
    if as_json:
        print_json({name: array.tolist() for name, array in batch.items()})
        return
    setup = trainer.setup
    lines = describe_batch(
        batch, setup.corpus.tokenizer, setup.objective.highlights_targets, setup.config.model.labels
    )
    console = Console(soft_wrap=True)
    for line in lines:
        console.print(line)


@cache_app.command("cache")
def list_cache(
    location: Annotated[
        str | None, typer.Argument(help="A directory or URL; by default the local cache.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete what no process or unfinished run needs.")
    ] = False,
    idle_days: Annotated[
        float, typer.Option(min=0, help="Also keep what was used within this many days.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """List or prune the token stores, tokenizers, records and compiled steps in the cache."""
    from jaxllm.data.store.cache import review_cache

    entries = review_cache(location, prune, idle_days)
    freed_bytes = sum(entry.bytes for entry in entries if entry.pruned)
    entries_by_kind = {
        kind: [entry._asdict() for entry in entries if entry.kind == kind]
        for kind in _CACHE_KIND_DESCRIPTIONS
    }
    if as_json:
        print_json(entries_by_kind | {"freed_bytes": freed_bytes})
        return
    for entry in entries:
        print(_format_cache_entry(entry, prune))
    total_bytes = sum(entry.bytes for entry in entries)
    counts = ", ".join(f"{kind}: {len(group)}" for kind, group in entries_by_kind.items())
    summary = f"{counts}; {total_bytes / 1e6:,.1f} MB"
    if prune:
        summary += f"; freed {freed_bytes / 1e6:,.1f} MB"
    print(summary)


def _format_cache_entry(entry: Any, prune: bool) -> str:
    if entry.tokens is None:
        description = _CACHE_KIND_DESCRIPTIONS[entry.kind]
    else:
        description = f"{entry.tokens:,} tokens from {entry.source!r}"
    if entry.kept_because:
        status = f"kept, as {entry.kept_because}"
    elif prune:
        status = "deleted"
    else:
        status = "may be pruned"
    return (
        f"{entry.folder}\n"
        f"  {entry.bytes / 1e6:,.1f} MB, {description}; idle {entry.idle_days:.1f} days; {status}"
    )
