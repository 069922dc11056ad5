"""How an objective's records are read and encoded."""

from collections.abc import Callable
from typing import NamedTuple

from jaxllm.config import Config
from jaxllm.data.prepare.encoders import Encoder
from jaxllm.text.records.documents import Reader, read_documents
from jaxllm.text.tokenizer.tokenizer import Tokenizer


class DatasetFormat(NamedTuple):
    """The defaults read plain text."""

    build_encoder: Callable[[Tokenizer, Config], Encoder] = lambda tokenizer, config: tokenizer
    read_texts: Reader = read_documents  # Yields the text to train or check a tokenizer on.
    is_chat: bool = False  # Whether the tokenizer needs a chat template.
    is_labelled: bool = False  # Whether the model's classes come from the data.
    keeps_fields: bool = False  # Whether all fields of a record are stored, as for rewards.


PLAIN_TEXT = DatasetFormat()
