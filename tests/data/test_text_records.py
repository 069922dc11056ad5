"""Text files and tables in any common format keep their meaning, or are rejected."""

import gzip
from collections import Counter

import pandas
import pytest

from jaxllm import UserError
from jaxllm.config import Config, DataConfig
from jaxllm.data.prepare.corpus import prepare_corpus, reopen_corpus
from jaxllm.data.prepare.encoders import ClassEncoder
from jaxllm.infer.classifier import read_texts
from jaxllm.text.records import reader
from jaxllm.text.records.labels import find_labels
from tests.data.support import CHATML, read_document_texts
from tests.support import make_documents


@pytest.fixture
def write_labels(write_file):
    def write(labels):
        table = pandas.DataFrame({"text": "a", "label": labels})
        return write_file(table.to_csv(index=False), "a.csv")

    return write


@pytest.mark.parametrize(
    "separator",
    [
        "\n<|endoftext|>\n",
        "<|endoftext|>",
        " <|endoftext|> ",
        "\n</s>\n",
        "<|endoftext|>\n<|startoftext|>",
    ],
)
@pytest.mark.parametrize("block_size", [7, 100, 1 << 20])
def test_end_of_text_marker_separates_documents(write_file, monkeypatch, separator, block_size):
    monkeypatch.setattr(reader, "_BLOCK", block_size)
    expected = [f"{text.strip()}." for text in make_documents(20)]
    expected.append('The <|endoftext|> token, "<|endoftext|>", <s>x</s>.')
    content = separator.join([*expected, ""])
    assert read_document_texts(write_file(content, "a.txt")) == expected
    assert read_document_texts(write_file([{"text": content}])) == expected


def test_spelling_variants_and_missing_value_markers_are_not_classes(write_file, write_labels):
    file = write_labels(
        ["Good.", "good\u200b", "ｇｏｏｄ", "'BAD'", "bad", "N/A", "(blank)", "NA", "-1"]
    )
    labels = find_labels([file], DataConfig())
    assert labels == ["bad", "good"]
    skipped = Counter()
    documents = ClassEncoder(CHATML, DataConfig(), labels).iter_documents(file, skipped)
    assert [values[-1] >> 1 for values, _ in documents] == [1, 1, 1, 0, 0]
    assert sum(count for reason, count in skipped.items() if reason.startswith("no label")) == 4
    assert find_labels([write_labels([-1, 1])], DataConfig()) == ["-1", "1"]
    assert find_labels([write_labels(["+", "-", "0"])], DataConfig()) == ["+", "-", "0"]
    file = write_file("text,label\na,x\ntext,label\nb,y\nTotal,2\n", "a.csv")
    assert find_labels([file], DataConfig()) == ["x", "y"]


@pytest.mark.parametrize(
    "labels",
    [
        ["drama,war", "war,drama"],
        ["a|b", "a"],
        ["['a', 'b']", "c"],
        [-1, 0, 1],
        ["None", "a", "b"],
        ["a/b", "a", "b"],
        ["NA", "EU", "AS"],
    ],
)
def test_multi_label_values_and_possibly_missing_labels_are_rejected(write_labels, labels):
    with pytest.raises(UserError, match=r"line 2: .*model\.labels"):
        find_labels([write_labels(labels)], DataConfig())


@pytest.mark.parametrize("names", ["text,text_pair", "premise,hypothesis", "Sentence1,Sentence2"])
def test_both_texts_of_a_pair_are_read(write_file, names):
    file = write_file(f"{names},label\nA cat.,An animal.,x\n", "a.csv")
    expected = "A cat.\n\nAn animal."
    [(values, _)] = ClassEncoder(CHATML, DataConfig(), ["x"]).iter_documents(file, Counter())
    assert CHATML.decode((values[:-1] >> 1).tolist()) == expected
    assert list(read_texts(file.name, DataConfig(), [], Counter())) == [{"text": expected}]


def test_table_without_a_header_is_read_with_the_suggested_setting(write_file):
    file = write_file("__label__1\tDull.\n__label__2\tFine.\n", "a.tsv")
    with pytest.raises(UserError, match=r"data\.columns=\[label,text\]"):
        find_labels([file], DataConfig())
    labels = find_labels([file], DataConfig(columns=["label", "text"]))
    assert labels == ["__label__1", "__label__2"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_unbalanced_quotes_do_not_merge_rows(write_file, name, delimiter):
    content = 'text,label\n"Best,pos\nawful,neg\nit was 5",neg\n'
    file = write_file(content.replace(",", delimiter), name)
    with pytest.raises(UserError, match=r"line 2: .*data\.csv_quotes=false"):
        read_document_texts(file)
    assert read_document_texts(file, csv_quotes=False) == ['"Best', "awful", 'it was 5"']
    assert len(read_document_texts(file, csv_quotes=True)) == 1


@pytest.mark.parametrize(("name", "header"), [("a.csv", "text\n"), ("a.txt", "")])
def test_blank_line_keeps_its_index(write_file, name, header):
    file = write_file(f"{header}first\n\nthird\n\n", name)
    records = reader.read_items(file.name, DataConfig(), Counter())
    actual = [record.value["text"] if header else record.value for record in records]
    assert actual == ["first", "", "third"]


def test_format_setting_overrides_the_file_extension(write_file):
    file = write_file([{"text": "é"}, {"text": "b"}], "a.txt")
    assert read_document_texts(file, format="jsonl") == ["é", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_mark_overrides_the_encoding_setting(write_file, encoding):
    file = write_file("\ufeffCafé\r\n".encode(encoding), "a.txt")
    assert read_document_texts(file, encoding="cp1252") == ["Café\n"]


def test_directory_may_mix_encodings_and_its_metadata_files_are_reported(write_file, tmp_path):
    for name in ("a.txt", "README.md", "LICENSE.txt", "~$b.csv"):
        write_file("Café", name)
    cp1252_path = write_file("déjà".encode("cp1252"), "b.txt").name
    config = Config.load(None, f"data.train={tmp_path}", "data.encoding=cp1252")
    with pytest.raises(UserError, match=r"a\.txt, line 1: it is UTF-8.*path: FILE, encoding"):
        prepare_corpus(config, tokenizer=CHATML)
    config = Config.load(
        None, f"data.train=[{tmp_path}, {{path: {cp1252_path}, encoding: cp1252}}]"
    )
    corpus = prepare_corpus(config, tokenizer=CHATML)
    reopened = reopen_corpus(config, CHATML, corpus.to_record())
    for store in (corpus.train[0].store, reopened.train[0].store):
        assert CHATML.decode(store.read_tokens(0, len(store)).tolist()) == "Cafédéjà"
    skipped_names = [reason.partition("(")[2] for reason in corpus.unread_counts]
    assert skipped_names == ["LICENSE.txt)", "README.md)", "~$b.csv)"]


@pytest.mark.parametrize(
    ("name", "prefix", "repeated_bytes", "message"),
    [
        ("a.jsonl.gz", b'{"text": "a", "b": [', b"[],", "values"),
        ("a.txt.gz", b"", b"\n", "white space"),
        ("a.jsonl.gz", b"", b"\n", "white space"),
    ],
)
def test_decompression_bomb_is_rejected(
    write_file, monkeypatch, name, prefix, repeated_bytes, message
):
    monkeypatch.setattr(reader, "MAX_VALUES", 1000, raising=False)
    monkeypatch.setattr(reader, "_BLOCK", 1 << 14)
    content = gzip.compress(prefix) + gzip.compress(repeated_bytes * 2**20) * 32
    with pytest.raises(UserError, match=message):
        read_document_texts(write_file(content, name))
