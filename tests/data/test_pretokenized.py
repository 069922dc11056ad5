from collections import Counter

import numpy as np
import pytest

from jaxllm import UserError
from jaxllm.config import DataConfig
from jaxllm.data.prepare import pretokenized, shard_writer
from jaxllm.data.prepare.build import build_store
from jaxllm.data.prepare.corpus import prepare_corpus
from jaxllm.text.files.listing import find_files
from tests.data.support import build_text_store, encode_documents, read_stored_documents
from tests.support import get_small_tokenizer, make_documents, make_tiny_config, write_jsonl

TEXTS = make_documents(30)
TOKEN_IDS = np.concatenate(encode_documents(TEXTS)).astype("<u2")


def import_token_file(path, content, **options):
    path.write_bytes(bytes(content))
    files = find_files([str(path)], Counter(), flat=True)
    return build_store(files, get_small_tokenizer(), DataConfig(**options))


def add_llmc_header(magic, version, token_ids):
    header = np.array([magic, version, len(token_ids), *[0] * 253], "<i4")
    return header.tobytes() + token_ids.tobytes()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TOKEN_IDS, {}),
        (TOKEN_IDS[:-1], {}),
        (np.where(TOKEN_IDS == 0, 2, TOKEN_IDS), {"separator_id": 2}),
        (add_llmc_header(20240520, 1, np.roll(TOKEN_IDS, 1)), {}),
        (add_llmc_header(20240801, 7, np.roll(TOKEN_IDS, 1).astype("<u4")), {}),
    ],
    ids=["nanogpt", "unterminated", "separator", "llm.c", "llm.c-32"],
)
def test_token_file_gives_the_same_store_as_its_text(tmp_path, monkeypatch, content, options):
    monkeypatch.setattr(pretokenized, "_BLOCK_BYTES", 52)
    store = import_token_file(tmp_path / "train.BIN", content, **options)
    assert read_stored_documents(store) == encode_documents(TEXTS)
    assert store.checksum == build_text_store(write_jsonl(tmp_path / "a.jsonl", TEXTS)).checksum
    assert store.skipped == {}


@pytest.mark.parametrize("block_bytes", [4, 52, 4096])
def test_interrupted_import_resumes(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(pretokenized, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(shard_writer, "SHARD_DOCUMENTS", 7)
    commit = shard_writer.ShardWriter.commit

    def commit_and_interrupt(self, cursor):
        commit(self, cursor)
        if cursor:
            raise KeyboardInterrupt

    monkeypatch.setattr(shard_writer.ShardWriter, "commit", commit_and_interrupt)
    with_empty_documents = np.repeat(TOKEN_IDS, np.where(TOKEN_IDS == 0, 2, 1))
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            import_token_file(tmp_path / "a.bin", with_empty_documents)
    store = import_token_file(tmp_path / "a.bin", with_empty_documents)
    assert read_stored_documents(store) == encode_documents(TEXTS)
    assert store.skipped == {"empty": 30}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(TOKEN_IDS)[:-1], "is truncated"),
        (add_llmc_header(20240520, 1, TOKEN_IDS)[:-2], "is truncated"),
        (TOKEN_IDS.astype("<u4"), "32-bit"),
        (TOKEN_IDS + 50_000, "tokenizer that made"),
    ],
    ids=["odd-size", "truncated", "uint32", "other-tokenizer"],
)
def test_malformed_token_file_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        import_token_file(tmp_path / "a.bin", content)


def test_token_file_requires_its_tokenizer(tmp_path):
    TOKEN_IDS.tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"Set tokenizer\.path"):
        prepare_corpus(make_tiny_config(tmp_path / "a.bin"))
    get_small_tokenizer().save(tmp_path / "tokenizer")
    config = make_tiny_config(tmp_path / "*.bin", f"tokenizer.path={tmp_path}/tokenizer")
    assert prepare_corpus(config).summarize()["documents"] == 30
