"""Downloads files from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from jaxllm.errors import UserError


def download_files(name: str, files: list[str], error_prefix: str) -> Path:
    """Downloads those of `files` that exist in a repository.

    Args:
        name: The repository id.
        files: File names or glob patterns.
        error_prefix: The start of the error message if the download fails.

    Returns:
        The cache directory that contains the files.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedProgressBar(tqdm):
        """Appears after a delay, so that cached files show no progress bar."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})

    try:
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=DelayedProgressBar))
    except Exception as error:  # not found, gated, offline and invalid name have different types
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{error_prefix} ({reason}). Check the name; a gated model needs `hf auth login`."
        ) from None
