"""Sources on the hub, in buckets, saved by `datasets`, pretokenized, or limited by max_tokens."""

import io
import itertools
import json
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxllm import Config, Trainer, UserError, storage
from jaxllm.data.prepare import build, chunks, pretokenized, shard_writer, token_limit
from jaxllm.data.prepare.corpus import prepare_corpus, reopen_corpus
from jaxllm.text.files import remote
from tests.data.support import build_text_store, read_stored_documents
from tests.support import TINY, get_small_tokenizer, make_documents, make_tiny_config, write_jsonl


def tokenize_corpus(path, *settings):
    return prepare_corpus(make_tiny_config(path, *settings), tokenizer=get_small_tokenizer())


def decode_source(source):
    return [get_small_tokenizer().decode(ids) for ids in read_stored_documents(source.store)]


def read_train_texts(path):
    return decode_source(tokenize_corpus(path).train[0])


def read_train_documents(path):
    return read_stored_documents(tokenize_corpus(path).train[0].store)


def to_jsonl(*items):
    records = [item if isinstance(item, dict) else {"text": item} for item in items]
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def to_parquet(texts):
    stream = io.BytesIO()
    parquet.write_table(pa.table({"url": texts, "text": texts}), stream, row_group_size=50)
    return stream.getvalue()


def test_hub_dataset_resolves_its_subset_and_split_and_pins_its_revision(hub, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", [0] * 3)
    splits = [{"split": "train", "path": "en/train-*"}, {"split": "test", "path": "en/test-*"}]
    card = {
        "configs": [
            {"config_name": "en", "data_files": splits},
            {"config_name": "zh", "data_files": "zh/**"},
        ]
    }
    files = {f"en/train-{index}.jsonl": to_jsonl(f"cat {index}") for index in range(7)}
    files |= {
        "en/test-0.parquet": to_parquet(["dog"]),
        "zh/a/b.jsonl": to_jsonl("猫"),
        "README.md": b"# A",
    }
    first_revision = hub.push("an/set", files, card)
    hub.faults = [("", 429), ("resolve", "cut"), ("resolve", "cut"), ("resolve", "cut")]
    corpus = tokenize_corpus("an/set:en", "data.eval=an/set:en")
    assert decode_source(corpus.train[0]) == [f"cat {index}" for index in range(7)]
    assert decode_source(corpus.eval) == ["dog"]
    assert not hub.faults
    assert read_train_texts("an/set:zh") == ["猫"]

    hub.push("an/set", files | {"en/train-0.jsonl": to_jsonl("new")}, card)
    config = make_tiny_config("an/set:en", "data.eval=an/set:en")
    reopened = reopen_corpus(config, corpus.tokenizer, corpus.to_record())
    assert reopened.to_record() == corpus.to_record()
    assert read_train_texts("an/set:en:train")[0] == "new"
    assert read_train_texts(f"an/set@{first_revision}:en")[0] == "cat 0"


def test_unreadable_hub_dataset_is_reported_with_the_cause(hub, tmp_path, monkeypatch):
    files = {
        "train.jsonl": to_jsonl("a"),
        "data/dev_1.jsonl": to_jsonl("b"),
        "contest.jsonl": to_jsonl("c"),
    }
    hub.push("an/plain", files)
    hub.push("an/two", {}, {"configs": [{"config_name": "en"}, {"config_name": "zh"}]})
    hub.push("an/gated", {})
    hub.gated.add("an/gated")
    assert read_train_texts("an/plain") == ["a"]
    assert read_train_texts("an/plain:validation") == ["b"]
    for name, message in [
        ("an/two", "It has: en, zh"),
        ("an/plain:test", "Its splits are: train, validation"),
        ("an/gated", "is gated"),
        ("an/other", "No file found at an/other.*no such dataset"),
        ("an/plain@v9", "no such dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            tokenize_corpus(name)
    (tmp_path / "an").mkdir()
    monkeypatch.chdir(tmp_path)
    hub.requests.clear()
    with pytest.raises(UserError, match="No file found"):
        tokenize_corpus("an/plain")
    assert not hub.requests


def test_large_hub_file_is_streamed(hub, monkeypatch):
    for name, size in {"SMALL": 0, "_FIRST_PIECE": 1 << 12, "_LARGEST_PIECE": 1 << 14}.items():
        monkeypatch.setattr(remote, name, size)
    texts = make_documents(3000)
    hub.push("an/set", {"a.jsonl": to_jsonl(*texts), "b.parquet": to_parquet(texts)})
    assert build_text_store("an/set").document_count == 6000
    assert hub.requests.count("resolve") <= 2


def test_bucket_files_are_fetched_once_and_their_copies_are_recognized(
    s3_bucket, tmp_path, monkeypatch
):
    for index in range(3):
        text = write_jsonl(tmp_path / f"text/{index}.jsonl", make_documents(20, index)).read_text()
        storage.write_text(storage.resolve_path(f"{s3_bucket}/text/{index}.jsonl"), text)
    fetch_calls = []
    fetch = remote.RemoteFile._fetch

    def fetch_and_record(*arguments):
        fetch_calls.append(arguments)
        return fetch(*arguments)

    monkeypatch.setattr(remote.RemoteFile, "_fetch", fetch_and_record)
    bucket_config = make_tiny_config(f"{s3_bucket}/text")
    local_config = make_tiny_config(tmp_path / "text")
    corpus = prepare_corpus(bucket_config)
    tokenizer = corpus.tokenizer
    assert prepare_corpus(bucket_config).to_record() == corpus.to_record()
    assert len(fetch_calls) == 3

    eval_config = bucket_config.replace({"data.eval": tmp_path / "text/2.jsonl"})
    record = prepare_corpus(eval_config, tokenizer=tokenizer).to_record()
    assert len(reopen_corpus(eval_config, tokenizer, record).train[0].files) == 2

    # This record has content digests, as do those of version 0.2.
    local_record = reopen_corpus(local_config, tokenizer, corpus.to_record()).to_record()
    reopened = reopen_corpus(bucket_config, tokenizer, local_record)
    assert reopened.train[0].store.checksum == corpus.train[0].store.checksum
    changed_path = tmp_path / "text/1.jsonl"
    changed_path.write_text(changed_path.read_text().replace("a", "e", 1))
    with pytest.raises(UserError, match=r"1\.jsonl changed"):
        reopen_corpus(local_config, tokenizer, corpus.to_record())


@pytest.mark.slow
def test_save_to_disk_directory_resolves_its_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    directory = tmp_path / "dataset"
    train_texts = make_documents(300, 0)
    test_texts = make_documents(300, 1)
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"text": train_texts}),
        test=datasets.Dataset.from_dict({"text": test_texts}),
    )
    splits.save_to_disk(directory, num_shards={"train": 2, "test": 1})
    # `map` leaves its cache files in the directory.
    datasets.load_from_disk(directory).map(lambda record: record | {"n": 1})
    corpus = tokenize_corpus(directory, f"data.eval={directory}")
    assert decode_source(corpus.train[0]) == train_texts
    assert decode_source(corpus.eval) == test_texts


@pytest.mark.parametrize("max_tokens", [3, 9000, 20_011, 10**6])
def test_max_tokens_is_filled_from_all_files_of_a_source(tmp_path, monkeypatch, max_tokens):
    for index in range(8):
        # The first two files have far fewer tokens per byte.
        url = "x" * 900 if index < 2 else ""
        records = [{"text": f"{index} {text}", "url": url} for text in make_documents(80, index)]
        (tmp_path / f"{index}.jsonl").write_bytes(to_jsonl(*records))
    total_tokens = tokenize_corpus(tmp_path).token_count
    corpus = tokenize_corpus(tmp_path, f"data.max_tokens={max_tokens}")
    assert 0.97 * min(max_tokens, total_tokens) <= corpus.token_count <= max_tokens
    assert len({text[0] for text in decode_source(corpus.train[0])}) >= min(max_tokens // 1024, 8)
    documents = read_stored_documents(corpus.train[0].store)
    assert all(document[-1] == corpus.tokenizer.eos_id for document in documents)

    monkeypatch.setattr(chunks, "_BATCH_CHARACTERS", 700)
    monkeypatch.setattr(shard_writer, "SHARD_TOKENS", 5000)
    config = make_tiny_config(
        tmp_path, f"data.max_tokens={max_tokens}", f"data.cache={tmp_path}/.other"
    )
    rebuilt = reopen_corpus(config, corpus.tokenizer, corpus.to_record())
    assert rebuilt.to_record() == corpus.to_record()


def test_max_tokens_subsamples_files_and_ends_an_infinite_iterable(tmp_path):
    for index in range(256):
        write_jsonl(tmp_path / f"{index:03}.jsonl", make_documents(5, index))
    assert len(tokenize_corpus(tmp_path, "data.max_tokens=500").train[0].files) == 64
    infinite_records = ({"text": f"the cat {index}"} for index in itertools.count())
    trainer = Trainer(Config.load(None, *TINY, "data.max_tokens=1000"), infinite_records)
    assert 990 < trainer.setup.corpus.token_count <= 1000


def test_excess_data_warning_precedes_tokenization(corpus, monkeypatch, capsys):
    monkeypatch.setattr(token_limit, "_MIN_WARNING_BYTES", 0)
    tokenize_corpus(corpus, "train.tokens=5000", "data.format=jsonl")
    assert "max_tokens" not in capsys.readouterr().err
    monkeypatch.setattr(build, "_write_store", None)
    with pytest.raises(TypeError):
        tokenize_corpus(corpus, "train.tokens=100")
    assert "set data.max_tokens" in capsys.readouterr().err


def test_tokenized_records_give_the_same_store_as_their_text(tmp_path):
    tokenizer = get_small_tokenizer()
    texts = make_documents(4)
    first, second, third, fourth = (
        [tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id] for text in texts
    )
    padded_record = {
        "input_ids": [7, 7, *fourth],
        "attention_mask": [0, 0] + [1] * len(fourth),
        "labels": [-100, -100, *fourth],
    }
    path = tmp_path / "a.jsonl"
    records = [{"input_ids": first[1:-1]}, {"input_ids": second + third}, padded_record]
    path.write_bytes(to_jsonl(*records))
    text_path = write_jsonl(tmp_path / "b.jsonl", texts)
    assert read_train_documents(path) == read_train_documents(text_path)
    with pytest.raises(UserError, match=r"Set tokenizer\.path"):
        prepare_corpus(make_tiny_config(path))
    for record, message in [
        ({"input_ids": [5, 10**6]}, "line 1: the id 1000000"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift"),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, "objective=sft"),
        ({"input_ids": [5, 6, 7], "loss_mask": [1]}, "has 1 values"),
    ]:
        path.write_bytes(to_jsonl(record))
        with pytest.raises(UserError, match=message):
            tokenize_corpus(path)


@pytest.mark.parametrize(
    "mask", [{"labels": [-100, -100, 7, -100, 9]}, {"completion_mask": [0, 0, 1, 0, 1]}]
)
def test_fine_tuning_uses_token_ids_and_their_mask_unchanged(tmp_path, mask):
    get_small_tokenizer().save(tmp_path)
    settings = (
        "objective=sft",
        f"tokenizer.path={tmp_path}",
        "tokenizer.vocab_size=null",
        "data.eval_fraction=0",
    )
    records = [{"input_ids": [5, 6, 7, 8, 9]} | mask]
    batch = Trainer(Config.load(None, *TINY, *settings), records).batch(1)
    assert batch["tokens"][0, :4].tolist() == [5, 6, 7, 8]
    assert batch["targets"][0, :4].tolist() == [6, 7, 8, 9]
    assert batch["weights"][0, :4].tolist() == [0, 1, 0, 1]
    assert batch["weights"].sum() == 2


@pytest.mark.parametrize(("dtype", "dtype_code"), [("<u2", 8), ("<i4", 4)])
def test_megatron_index_defines_document_boundaries(tmp_path, monkeypatch, dtype, dtype_code):
    monkeypatch.setattr(pretokenized, "_BLOCK_BYTES", 8)
    bos = get_small_tokenizer().bos_id
    eos = get_small_tokenizer().eos_id
    itemsize = np.dtype(dtype).itemsize
    sequences = [[bos, 15, 16], [17], [18, 19, eos], [20]]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * itemsize
    first_sequences = np.array([0, 2, 3, 4], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, dtype_code, 4, 4)
    tables = lengths.tobytes() + pointers.tobytes() + first_sequences.tobytes()
    (tmp_path / "a.idx").write_bytes(header + tables)
    content = np.concatenate(sequences).astype(dtype).tobytes()
    (tmp_path / "a.bin").write_bytes(content)
    for path in (tmp_path, tmp_path / "a.bin"):
        assert read_train_documents(path) == [[15, 16, 17, eos], [18, 19, eos], [20, eos]]
    (tmp_path / "a.bin").write_bytes(content[:-itemsize])
    with pytest.raises(UserError, match="or one is truncated"):
        tokenize_corpus(tmp_path)
