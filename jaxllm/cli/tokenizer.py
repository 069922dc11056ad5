"""`jaxllm tokenizer`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxllm.cli.common import AsJson, print_json, print_result
from jaxllm.cli.plugins import Plugins
from jaxllm.errors import UserError

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

    from jaxllm.text.tokenizer.tokenizer import Tokenizer
    from jaxllm.text.tokenizer.tokenizer_stats import TokenizerStats

app = typer.Typer(help="Train and compare tokenizers.", no_args_is_help=True)

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as data.encoding=gb18030."),
]

_EXCERPT_CANDIDATES = 16  # the excerpt is taken from the longest of this many first texts
_EXCERPT_LENGTH = 240  # in characters


@app.command()
def train(
    patterns: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, directories, globs or URLs.")
    ],
    output_path: Annotated[
        str, typer.Option("--out", metavar="DIR", help="A new directory, to use as tokenizer.path.")
    ],
    vocab_size: Annotated[
        int | None, typer.Option(help="By default derived from the size of the text.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option(metavar="bpe|byte|char|word", help="[default: bpe]")
    ] = None,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer that jaxllm and transformers load."""
    from jaxllm import storage
    from jaxllm.config import Config
    from jaxllm.text.files.listing import find_files
    from jaxllm.text.tokenizer.training import train_tokenizer, warn_if_short

    settings: dict[str, Any] = {"data": {"train": patterns}}
    if vocab_size is not None:
        settings["tokenizer.vocab_size"] = vocab_size
    if kind is not None:
        settings["tokenizer.kind"] = kind
    config = Config.load(None, *(overrides or ()), **settings)
    directory = storage.resolve_path(output_path)
    if any((directory / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        raise UserError(
            f"{output_path} already holds a tokenizer, which a model may depend on. "
            "Choose a new --out."
        )
    files = find_files(patterns, Counter(), any_name=bool(config.data.format))
    storage.check_writable(directory)
    tokenizer = train_tokenizer([files], config.tokenizer, config.data)
    warn_if_short(tokenizer, config.tokenizer)
    tokenizer.save(directory)
    result = {
        "out": str(directory),
        "kind": config.tokenizer.kind,
        "vocab_size": tokenizer.vocab_size,
    }
    print_result(result, as_json)


@app.command("stats")
def compare_tokenizers(
    sources: Annotated[
        list[str], typer.Argument(metavar="TOKENIZER...", help="Files, directories or hub names.")
    ],
    data: Annotated[list[str], typer.Option(metavar="FILE", help="The text; may be repeated.")],
    sample_bytes: Annotated[
        int, typer.Option(min=1, help="Larger data is sampled down to this size.")
    ] = 8_000_000,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Compare tokenizers on your text."""
    from jaxllm.config import Config
    from jaxllm.text.files.listing import find_files
    from jaxllm.text.records.text_sample import sample_text
    from jaxllm.text.tokenizer.pretrained import load_tokenizer
    from jaxllm.text.tokenizer.tokenizer_stats import measure_tokenizer

    data_config = Config.load(None, *(overrides or ())).data
    tokenizers = {source: load_tokenizer(source, lossless=False) for source in sources}
    files = find_files(data, Counter(), any_name=bool(data_config.format))
    texts = sample_text(files, data_config, sample_bytes)
    if not texts:
        raise UserError(f"{data[0]} contains no text. Check the path and data.text_field.")
    stats_by_name = {
        name: measure_tokenizer(tokenizer, texts) for name, tokenizer in tokenizers.items()
    }
    if as_json:
        print_json({name: stats._asdict() for name, stats in stats_by_name.items()})
    else:
        excerpt = max(texts[:_EXCERPT_CANDIDATES], key=len)[:_EXCERPT_LENGTH]
        _print_comparison(tokenizers, stats_by_name, excerpt)


def _print_comparison(
    tokenizers: dict[str, "Tokenizer"], stats_by_name: dict[str, "TokenizerStats"], excerpt: str
) -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    has_color = bool(console.color_system) and not console.no_color
    separator = "" if has_color else "|"
    console.print(_build_stats_table(stats_by_name))
    for name, tokenizer in tokenizers.items():
        console.print(f"\n{name}", style="bold")
        console.print(_render_tokens(tokenizer, excerpt, separator), soft_wrap=True)


def _build_stats_table(stats_by_name: dict[str, "TokenizerStats"]) -> "Table":
    from rich.table import Table

    table = Table(box=None)
    table.add_column("tokenizer", overflow="fold")
    for heading in ("vocabulary", "bytes/token", "unknown", "used", "round trip"):
        table.add_column(heading, justify="right")
    for name, stats in stats_by_name.items():
        table.add_row(
            name,
            f"{stats.vocab_size:,}",
            f"{stats.bytes_per_token:.2f}",
            f"{stats.unknown_rate:.2%}",
            f"{stats.vocabulary_used:.1%}",
            "yes" if stats.round_trip else "no",
        )
    return table


def _render_tokens(tokenizer: "Tokenizer", text: str, separator: str) -> "Text":
    """Colors each token of `text`: red if it is unknown, yellow if a character spans several."""
    from rich.text import Text

    from jaxllm.text.tokenizer.tokenizer_stats import iter_token_segments

    rendered = Text()
    for index, (segment, token_ids) in enumerate(iter_token_segments(tokenizer, text)):
        if tokenizer.unk_id in token_ids:
            color = "red"
        elif len(token_ids) > 1:
            color = "yellow"
        else:
            color = "white" if index % 2 else "cyan"
        escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in segment)
        rendered.append(escaped + separator, f"black on {color}")
    return rendered
