"""Lists the files of one split of a Hugging Face dataset, on the hub or from `save_to_disk`."""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import fsspec

from jaxllm import storage
from jaxllm.console import log_info
from jaxllm.errors import UserError
from jaxllm.text.files.formats import get_suffixes, is_hidden, is_pretokenized

# The default splits, in order of preference.
TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation", "test")
_DATASET_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(?P<selectors>(:[^:]+){0,2})"
)
# If a dataset's card lists no files, these keywords in a file's path determine its split.
_SPLIT_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_MAX_LISTED_NAMES = 20

Listing = dict[str, dict[str, Any]]  # fsspec's file info by path


class DatasetNotFoundError(UserError):
    """The hub is unreachable or does not have the dataset."""


def is_dataset_name(pattern: str) -> bool:
    """Returns whether `pattern` is `owner/name[@revision][:subset][:split]` and not a local path.

    A misspelled path must not download someone else's dataset.
    """
    match = _DATASET_NAME.fullmatch(pattern)
    if not match or os.path.lexists(pattern.partition("/")[0]):
        return False
    return not (get_suffixes(match["repo"]) or is_pretokenized(match["repo"]))


def find_pinned_revision(pattern: str, saved_names: Collection[str]) -> str | None:
    """Returns the commit of the dataset `pattern` that the file names of a run refer to, if any."""
    repo = re.split("[@:]", pattern)[0]
    prefix = f"hf://datasets/{repo}@"
    for name in saved_names:
        if name.startswith(prefix):
            return name.removeprefix(prefix).partition("/")[0]
    return None


def list_hub_files(
    pattern: str, default_splits: Sequence[str], pinned_revision: str | None
) -> tuple[fsspec.AbstractFileSystem, Listing]:
    """Lists the files of one split of a dataset on the hub.

    Args:
        pattern: `owner/name[@revision][:subset][:split]`.
        default_splits: The splits to try, in order, if `pattern` names none.
        pinned_revision: A commit that overrides the revision in `pattern`.

    Returns:
        The filesystem and the files. Their paths include the commit, so the dataset cannot
        change while it is read.
    """
    from huggingface_hub import HfFileSystem

    match = _DATASET_NAME.fullmatch(pattern)
    assert match
    repo = match["repo"]
    selectors = match["selectors"].split(":")[1:]
    info = _fetch_dataset_info(repo, pinned_revision or match["revision"])

    configs = info.card_data.get("configs") if info.card_data else None
    subsets = {config["config_name"]: config for config in configs or []} or {"default": {}}
    default_subsets = [
        name
        for name, config in subsets.items()
        if config.get("default") or name == "default" or len(subsets) == 1
    ]
    if len(selectors) == 2 or (selectors and (selectors[0] in subsets or not default_subsets)):
        subset = selectors.pop(0)
    else:
        subset = next(iter(default_subsets), None)
    if subset not in subsets:
        raise UserError(
            f"Name a subset of {repo}, as in {repo}:{next(iter(subsets))}. "
            f"It has: {_format_names(subsets)}."
        )

    fs = HfFileSystem()
    root = f"datasets/{repo}@{info.sha}/{subsets[subset].get('data_dir', '')}".rstrip("/")
    listers = _make_split_listers(fs, root, subsets[subset].get("data_files"))
    requested_splits = selectors or default_splits
    split = next((name for name in requested_splits if name in listers), None)
    if not split:
        raise UserError(
            f"{repo}:{subset} has no split {' or '.join(requested_splits)}. Name one, as in "
            f"{repo}:{subset}:SPLIT. Its splits are: {_format_names(listers)}. "
            f"The subsets are: {_format_names(subsets)}."
        )
    log_info(f"Dataset {repo}, subset {subset}, split {split}, at revision {info.sha}.")
    return fs, listers[split]()


def _fetch_dataset_info(repo: str, revision: str | None) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    api = HfApi()

    def request_info() -> Any:
        try:
            info = api.dataset_info(repo, revision=revision, expand=["sha", "cardData", "gated"])
            if info.gated:
                api.auth_check(repo, repo_type="dataset")
        except HfHubHTTPError:
            raise
        except Exception as error:  # when offline, a misspelled path must fail without retries
            raise DatasetNotFoundError(
                f"the hub cannot be asked for such a dataset ({error})"
            ) from None
        return info

    try:
        return storage.call_with_retries(request_info)
    except GatedRepoError:
        raise UserError(
            f"The dataset {repo} is gated. Accept its terms on the hub, and run `hf auth login`."
        ) from None
    except RepositoryNotFoundError:
        raise DatasetNotFoundError(
            "the hub has no such dataset; a private one needs `hf auth login`"
        ) from None
    except HfHubHTTPError as error:
        reason = str(error).strip().splitlines()[0]
        raise DatasetNotFoundError(f"the hub gives no such dataset ({reason})") from None


def _make_split_listers(
    fs: fsspec.AbstractFileSystem, root: str, data_files: Any
) -> dict[str, Callable[[], Listing]]:
    """Determines the splits of a subset.

    Args:
        fs: The hub's filesystem.
        root: The subset's directory.
        data_files: That entry of the dataset card. Without it, file names determine the splits.

    Returns:
        For each split, a function that lists its files.
    """

    def filter_visible_files(listing: Listing) -> Listing:
        return {
            name: info
            for name, info in listing.items()
            if info["type"] == "file" and not is_hidden(name[len(root) :])
        }

    def list_matching_files(patterns: str | list[str]) -> Listing:
        if isinstance(patterns, str):
            patterns = [patterns]
        listing: Listing = {}
        for pattern in patterns:
            # `datasets` allows ** next to other characters, and fsspec does not.
            fsspec_pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
            listing |= fs.glob(f"{root}/{fsspec_pattern}", detail=True)
        return filter_visible_files(listing)

    if isinstance(data_files, list) and data_files and isinstance(data_files[0], dict):
        return {
            str(entry["split"]): partial(list_matching_files, entry["path"]) for entry in data_files
        }
    if data_files:
        return {"train": partial(list_matching_files, data_files)}

    visible_files = filter_visible_files(fs.find(root, detail=True))
    files = {name: info for name, info in visible_files.items() if get_suffixes(name)}
    listers: dict[str, Callable[[], Listing]] = {}
    for split, keywords in _SPLIT_KEYWORDS.items():
        keyword = re.compile(rf"[-._ 0-9/]({keywords})[-._ 0-9/]")
        split_files = {
            name: info for name, info in files.items() if keyword.search(name, len(root))
        }
        if split_files:
            listers[split] = split_files.copy
    return listers or {"train": files.copy}


def _format_names(names: Collection[str]) -> str:
    text = ", ".join(list(names)[:_MAX_LISTED_NAMES])
    return f"{text}, ..." if len(names) > _MAX_LISTED_NAMES else text


def find_saved_dataset_extras(
    names: Sequence[str], splits: Sequence[str], open_file: Callable[[str], AbstractContextManager]
) -> dict[str, str]:
    """Finds the files in `save_to_disk` directories that do not hold the requested records.

    Args:
        names: The names of all files that a pattern matched.
        splits: The splits to try, in order.
        open_file: Opens one of `names`.

    Returns:
        The skip reason of each such file, which is empty if the file need not be reported.
    """
    reasons: dict[str, str] = {}
    arrow_directories = {name.rpartition("/")[0] for name in names if name.endswith(".arrow")}
    for manifest_name in names:
        if not manifest_name.endswith(("/dataset_dict.json", "/state.json")):
            continue
        directory, _, base_name = manifest_name.rpartition("/")
        prefix = f"{directory}/"
        if not any(f"{path}/".startswith(prefix) for path in arrow_directories):
            continue
        with open_file(manifest_name) as stream:
            manifest = json.load(stream)
        if base_name == "dataset_dict.json":
            split = next((name for name in splits if name in manifest["splits"]), None)
            if not split:
                raise UserError(
                    f"{directory} has no split {splits[0]}. Name one of its directories: "
                    f"{_format_names(manifest['splits'])}."
                )
            data_names = {name for name in names if name.startswith(f"{prefix}{split}/")}
            reason = "file of another split"
        else:
            data_names = {
                f"{prefix}{entry['filename']}" for entry in manifest.get("_data_files", [])
            }
            reason = ""
        if not data_names:
            continue
        for name in names:
            if name.startswith(prefix) and name not in data_names and not reasons.get(name):
                reasons[name] = reason if name.endswith(".arrow") else ""
    return reasons
