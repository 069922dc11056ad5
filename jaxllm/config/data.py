"""The settings of data sources, tokenization and the layout of sequences."""

import codecs
import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from jaxllm.config.section import Count, FractionBelowOne, Location, Positive, Section

Paths = Location | Annotated[list[Location], Field(min_length=1)]


def to_path_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


class TokenizerConfig(Section):
    # A `tokenizer.json`, a directory or a Hub id. If unset, a tokenizer is trained.
    path: Location | None = None
    # The kind of tokenizer to train.
    kind: Literal["bpe", "byte", "char", "word"] = "bpe"
    # The vocabulary size, including bytes and special tokens. If unset, it is derived from the
    # corpus.
    vocab_size: Count | None = None
    # The minimum count of a pair to merge it, or of a word to keep it.
    min_frequency: Count = 2
    # Additional special tokens to reserve.
    special_tokens: list[Annotated[str, Field(min_length=2)]] = Field(default_factory=list)
    # The number of bytes of text to train on. It must be below 2^31, because the BPE trainer counts
    # pairs in 32 bits.
    sample_bytes: Annotated[Count, Field(lt=2**31)] = 32_000_000


def _normalize_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(
            f"data.encoding={name} is not a text encoding. Try utf-8, gb18030 or utf-16."
        ) from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_normalize_encoding)]


class SourceConfig(Section):
    # A path, glob, directory or URL, or a list of them.
    path: Paths
    # The source's mixture weight, in sequences. Set it for all sources or for none.
    weight: Positive | None = None
    # Overrides `data.encoding` for this path.
    encoding: Encoding | None = None


class DataConfig(Section):
    # The training files: a path, glob, directory, URL or Hub dataset, or a list of them.
    train: Location | Annotated[list[Location | SourceConfig], Field(min_length=1)] | None = None
    # The validation files. If unset, a validation split is held out from `train`.
    eval: Paths | None = None
    # Additional validation sets, by name: `wiki=wiki.txt` logs `eval_wiki_loss`.
    eval_sets: dict[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], Paths] = Field(
        default_factory=dict
    )
    # The fraction of `train` to hold out, at most 5M tokens. If unset, it is 0.01, or up to 0.1 of
    # a tiny corpus. 0 holds out nothing.
    eval_fraction: FractionBelowOne | None = None
    # The maximum number of tokens to prepare from each source, sampled across all of it.
    max_tokens: Count | None = None
    # The sequence length in tokens. If unset, it is derived from the data.
    seq_len: Annotated[Count, Field(ge=2)] | None = None
    # The number of tokens between the starts of consecutive sequences. Below `seq_len`, sequences
    # overlap.
    stride: Count | None = None
    # Renames fields, as in `prompt=question`.
    fields: dict[str, str | list[str] | None] = Field(default_factory=dict)
    # The column names, if a table has no header.
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    # The field or column that contains the text; `text`, or else `content`, if unset.
    text_field: str | None = None
    # The field that contains the class label; `label`, `labels`, `category` or `class` if unset.
    label_field: str | None = None
    # `chatml`, `plain` or a Jinja file. If unset, it is the model's template, or else `chatml`.
    chat_template: Location | None = None
    # Arguments for the chat template.
    template_args: dict[str, Any] = Field(default_factory=dict)
    # The handling of an example longer than `seq_len`. If unset, it is dropped, and dropping over
    # 5% is an error.
    overlong: Literal["drop", "truncate", "error"] | None = None
    # Any of Python's text encodings. A byte-order mark overrides it.
    encoding: Encoding = "utf-8"
    # The file format, which overrides the file extensions.
    format: Literal["txt", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] | None = None
    # Whether `"` quotes a cell in CSV and TSV. If unset it does, but a quote that appears to merge
    # rows is rejected.
    csv_quotes: bool | None = None
    # The token id that separates documents in a `.bin` file; EOS if unset.
    separator_id: Annotated[int, Field(ge=0)] | None = None
    # The directory for token stores. If unset, it is in the bucket of `out`, or else in the user's
    # cache directory.
    cache: Location | None = None
    # How documents or examples are arranged into sequences. If unset, the objective selects it.
    layout: Literal["stream", "packed", "grouped", "padded"] | None = None
    # Shuffles the sequences in each epoch.
    shuffle: bool = True
    # Drops an epoch's last batch if it is incomplete.
    drop_last: bool = False

    @property
    def sources(self) -> list[list[str]]:
        """The paths of each source. Paths without weights form one source together."""
        paths = [to_path_list(entry.path) for entry in self._entries]
        if self.weights or not paths:
            return paths
        return [[path for entry_paths in paths for path in entry_paths]]

    @property
    def weights(self) -> list[float] | None:
        return [entry.weight for entry in self._entries if entry.weight] or None

    @property
    def encodings(self) -> dict[str, str]:
        """The encoding of each path that overrides `encoding`."""
        return {
            path: entry.encoding
            for entry in self._entries
            for path in to_path_list(entry.path)
            if entry.encoding
        }

    @property
    def _entries(self) -> list[SourceConfig]:
        entries = [self.train] if isinstance(self.train, str) else self.train or []
        return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]

    @field_validator("template_args")
    @classmethod
    def _parse_template_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Parses the command line's booleans and integers. In Jinja, the string "false" is true."""
        parsed = dict(arguments)
        for name, value in arguments.items():
            if isinstance(value, str) and (value.lower() in ("true", "false") or value.isdecimal()):
                with suppress(ValueError):
                    parsed[name] = json.loads(value.lower())
        return parsed

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if self.weights and len(self.weights) < len(self._entries):
            raise ValueError(
                "Only some sources of data.train have a weight. Set it for all or for none."
            )
        return self

    @model_validator(mode="after")
    def _validate_stride(self) -> Self:
        if self.stride and self.seq_len and self.stride > self.seq_len:
            raise ValueError(
                f"data.stride ({self.stride}) would skip text. "
                f"Set it to data.seq_len ({self.seq_len}) or less."
            )
        return self
