"""Infers the format of a file from its name."""

import re

COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd"}  # suffix to fsspec codec
ARCHIVES = ("tar", "zip")
_FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet", "arrow")
_SUFFIX_ALIASES = {
    "md": "txt",
    "markdown": "txt",
    "text": "txt",
    "ndjson": "jsonl",
    "tgz": "tar.gz",
    "zstd": "zst",
}
KNOWN_SUFFIXES = (
    ".txt, .md, .jsonl, .json, .csv, .tsv, .parquet and .arrow, "
    "also in .gz, .bz2, .xz, .zst, .tar and .zip"
)
METADATA_SKIP_REASON = "README, licence or lock file"
UNKNOWN_FORMAT_SKIP_REASON = "file of unknown format"
_METADATA_FILE = re.compile(
    r"(read_?me|licen[cs]e|copying)([-_.]([a-z]{2}|mit|apache|zh.cn))?(\.(txt|md|rst))?"
    r"|dataset_infos?\.json|~\$.*"
)


def get_suffixes(name: str) -> list[str]:
    """Parses the format, archive and compression suffixes of a file name or URL.

    Returns:
        The suffixes, innermost first: `a.v2.JSONL.tgz` gives `["jsonl", "tar", "gz"]`. The list
        is empty if the name has neither a known format nor an archive suffix.
    """
    if name.startswith(("http://", "https://")):
        name = name.partition("?")[0]
    base_name = name.rpartition("/")[2].lower()
    suffixes: list[str] = []
    for suffix in reversed(base_name.split(".")[1:]):
        parts = _SUFFIX_ALIASES.get(suffix, suffix).split(".")
        if parts[0] in _FORMATS:
            return parts + suffixes
        if parts[0] not in (*COMPRESSIONS, *ARCHIVES):
            break
        suffixes = parts + suffixes
    return suffixes if any(suffix in ARCHIVES for suffix in suffixes) else []


def get_compression_suffixes(name: str) -> list[str]:
    """Returns the compression suffix, if any, of a file whose name does not give its format."""
    suffix = name.rpartition(".")[2].lower()
    return [suffix] if suffix in COMPRESSIONS else []


def is_pretokenized(name: str) -> bool:
    """Returns whether `name` is that of a file of token ids.

    Model weights also end in `.bin`, so such a file is read only if the pattern has that suffix.
    """
    return name.lower().endswith(".bin")


def is_metadata_file(path: str) -> bool:
    """Returns whether `path` is a README, license, dataset description or lock file."""
    return bool(_METADATA_FILE.fullmatch(path.rpartition("/")[2].lower()))


def is_hidden(path: str) -> bool:
    """Returns whether any component of `path` is a dotfile or a macOS resource directory."""
    return any(
        part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in path.split("/")
    )
