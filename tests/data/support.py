"""Helpers for the tests of token stores and encoders."""

import json
from collections import Counter

import numpy as np

from jaxllm.config import DataConfig
from jaxllm.data.prepare.build import build_store
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from jaxllm.text.files.listing import find_files
from jaxllm.text.records.documents import read_documents
from tests.support import get_small_tokenizer, make_tiny_config

CHATML = prepare_chat_tokenizer(get_small_tokenizer(), None, {})


def build_text_store(path, tokenizer=None):
    files = find_files([str(path)], Counter())
    return build_store(files, tokenizer or get_small_tokenizer(), DataConfig())


def prepare_train_store(path, *settings, **overrides):
    return prepare_corpus(make_tiny_config(path, *settings, **overrides)).train[0].store


def read_stored_documents(store):
    tokens = store.read_tokens(0, len(store))
    starts = store.read_document_starts(0, len(store))
    return [document.tolist() for document in np.split(tokens, starts[1:])]


def encode_documents(texts):
    tokenizer = get_small_tokenizer()
    return [[*tokenizer.encode(text), tokenizer.eos_id] for text in texts]


def write_input_file(directory, content, name="a.jsonl"):
    """Writes records, text or bytes, and returns the `File`."""
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    if isinstance(content, str):
        content = content.encode()
    (directory / name).write_bytes(content)
    return find_files([str(directory / name)], Counter())[0]


def read_document_texts(file, **options):
    documents = read_documents(file, DataConfig(**options), Counter())
    return ["".join(document) for document in documents]
