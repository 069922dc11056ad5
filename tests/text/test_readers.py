import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tarfile
import tracemalloc
import zipfile
from collections import Counter

import fsspec
import pyarrow
import pytest
from fsspec.compression import compr
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from jaxllm import UserError
from jaxllm.config import DataConfig
from jaxllm.text.diagnostics import remove_diagnostics
from jaxllm.text.files.listing import find_files
from jaxllm.text.records import reader
from jaxllm.text.records.documents import read_documents

TEXTS = ['She said, "go";\nhe\twent.', "学而时习之\u2028不亦说乎", "third 🙂"]


def read_texts(path, skipped=None, **options):
    skipped = Counter() if skipped is None else skipped
    config = DataConfig(**options)
    files = find_files([str(path)], skipped, any_name=bool(config.format))
    return [
        "".join(document) for file in files for document in read_documents(file, config, skipped)
    ]


def make_jsonl(texts=TEXTS, field="text"):
    return "".join(
        json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts
    ).encode()


def make_csv(delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(TEXTS)]
    )
    return buffer.getvalue().encode()


def make_parquet():
    buffer = io.BytesIO()
    parquet.write_table(pyarrow.table({"text": TEXTS}), buffer)
    return buffer.getvalue()


def make_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def compress_zstd(content):
    buffer = io.BytesIO()
    with compr["zstd"](buffer, mode="wb") as file:
        file.write(content)
    return buffer.getvalue()


BOM = b"\xef\xbb\xbf"
FILES = {
    "a.jsonl": make_jsonl(),
    "windows.JSONL": BOM + make_jsonl().replace(b"\n", b"\r\n\r\n"),
    "joined.jsonl": BOM + make_jsonl(TEXTS[:1]) + BOM + make_jsonl(TEXTS[1:]).rstrip(),
    "lines.json": make_jsonl(),
    "array.json": json.dumps(
        [{"text": text, "score": float("nan")} for text in TEXTS], indent=2
    ).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.csv": make_csv(","),
    "excel.csv": BOM + make_csv(";").replace(b"\n", b"\r\n"),
    "hint.csv": b"sep=;\n" + make_csv(";"),
    "typed.csv": make_csv(",").replace(b"id,text", b"ID, Text") + b"  \n,\n",
    "spaced.csv": make_csv("|").replace(b"|", b", "),
    "commas.tsv": make_csv(","),
    "a.tsv": make_csv("\t"),
    "a.parquet": make_parquet(),
    "a.v2.jsonl.gz": gzip.compress(make_jsonl()),
    "a.jsonl.bz2": bz2.compress(make_jsonl()),
    "a.jsonl.xz": lzma.compress(make_jsonl()),
    "a.jsonl.zst": compress_zstd(make_jsonl()),
    "a.jsonl.tar.gz": gzip.compress(
        make_tar(
            {
                "x/part-0": make_jsonl(TEXTS[:1], "content"),
                "x/._b.jsonl": b"\0",
                "LICENSE": b"?",
                "b.jsonl": make_jsonl(TEXTS[1:]),
            }
        )
    ),
    "a.tgz": gzip.compress(make_tar({"./a.parquet": make_parquet()})),
    "a.zip": make_zip({"a.csv.gz": gzip.compress(make_csv(",")), "__MACOSX/a.csv": b"\0"}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    "name", [name for name in FILES if name.endswith(("z", "bz2", "zst", "zip", "parquet"))]
)
@pytest.mark.parametrize("removed_bytes", [4, 40])
def test_a_truncated_file_is_reported_by_name(tmp_path, name, removed_bytes):
    (tmp_path / name).write_bytes(FILES[name][:-removed_bytes])
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        read_texts(tmp_path / name)


@pytest.mark.parametrize("size", [600, 1024, 1100])
def test_a_truncated_tar_is_rejected_even_at_a_member_boundary(tmp_path, size):
    (tmp_path / "a.tar").write_bytes(make_tar({"a.txt": b"one " * 100, "b.txt": b"two"})[:size])
    with pytest.raises(UserError, match="truncated"):
        read_texts(tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", make_jsonl() + b'{"text": "cut\n' + make_jsonl(), "line 4: broken JSON"),
        ("a.jsonl", make_jsonl() + b'{"text": "no brace"\n' + make_jsonl(), "line 4: broken JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3: broken JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: broken JSON"),
        ("a.jsonl", b'{"a":' * 100_000, "nested too deeply"),
        (
            "a.jsonl",
            make_jsonl(field="body"),
            "line 1: no field 'text' or 'content'.*'id', 'body'.*data.text_field",
        ),
        ("a.jsonl", make_jsonl() + b'{"text": ["a"]}', "line 4: expected text but found list"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        (
            "a.txt",
            b"ok\nok\n" + "中文".encode("gb18030"),
            "line 3: the byte at offset 6.*data.encoding",
        ),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,with, a comma\n', "line 4: 3 fields"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 2: broken quoting"),
        ("a.docx", b"?", "data.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_reported_with_its_location(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_texts(tmp_path / name)


def test_reading_options_make_otherwise_rejected_files_readable(tmp_path):
    (tmp_path / "a.raw").write_bytes("中文\r\n".encode("gb18030"))
    assert read_texts(tmp_path / "a.raw", encoding="GB18030", format="txt") == ["中文\n"]
    (tmp_path / "a.tsv").write_bytes(b'id\tbody\n1\t"Go," he said\n')
    assert read_texts(tmp_path / "a.tsv", text_field="body", csv_quotes=False) == ['"Go," he said']


def test_a_directory_is_read_in_order_and_skipped_input_is_counted(tmp_path):
    for name, content in {
        "d/b.md": b"b",
        "d/sub/c.txt": b"c",
        "d/a.jsonl": make_jsonl(["a", " ", None]),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "d/logo.png").write_bytes(b"?")
    (tmp_path / "d/.hidden.txt").write_bytes(b"?")
    (tmp_path / "far").mkdir()
    (tmp_path / "far/z[1].txt").write_text("z")
    (tmp_path / "d/zlink").symlink_to(tmp_path / "far")
    skipped = Counter()
    assert read_texts(tmp_path / "d", skipped) == ["a", "b", "c", "z"]
    assert remove_diagnostics(skipped) == {"empty": 2, "file of unknown format (logo.png)": 1}
    assert read_texts(tmp_path / "d/**/c.txt") == ["c"]
    assert read_texts(tmp_path / "far/z[1].txt") == ["z"]
    with pytest.raises(UserError, match=r"No file found at .*nothing"):
        read_texts(tmp_path / "nothing*.txt")


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(str.strip)
    ),
    st.data(),
)
def test_records_do_not_depend_on_block_boundaries(texts, data):
    items = [{"n": -1.5e10, "text": text, "flag": False} for text in texts]
    fsspec.filesystem("memory").pipe(
        "/a.json", json.dumps(items, ensure_ascii=data.draw(st.booleans())).encode()
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_BLOCK", data.draw(st.integers(4, 40)))
        assert read_texts("memory://a.json") == (texts or [])


@pytest.mark.parametrize("separator", [", ", "\n"], ids=["array", "concatenated"])
@pytest.mark.parametrize(
    "literal", ["NaN", "-Infinity", "1e400", "0.1", str(2**100), r'"\ud83d"', r'"\ude00"']
)
def test_json_values_equal_those_of_the_standard_library(tmp_path, separator, literal):
    item = f'{{"value": {literal}}}'
    text = separator.join([item, item])
    (tmp_path / "a.json").write_text(text if separator == "\n" else f"[{text}]")
    (file,) = find_files([str(tmp_path / "a.json")], Counter())
    actual = [record.value for record in reader.read_records(file, DataConfig(), Counter())]
    assert repr(actual) == repr([json.loads(item)] * 2)  # NaN is not equal to itself


def test_a_record_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_RECORD_CHARACTERS", 1 << 20)
    (tmp_path / "a.jsonl").write_bytes(make_jsonl(["a", "b" * (8 << 20)]))
    with pytest.raises(UserError, match="line 2: a record is longer"):
        read_texts(tmp_path / "a.jsonl")


def test_one_huge_document_is_streamed(tmp_path):
    (tmp_path / "a.txt").write_text("word " * 8_000_000)
    (file,) = find_files([str(tmp_path / "a.txt")], Counter())
    tracemalloc.start()
    size = sum(
        len(part) for document in read_documents(file, DataConfig(), Counter()) for part in document
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 40_000_000
    assert peak_bytes < 10_000_000


def test_concatenated_archives_are_all_read(tmp_path):
    halves = [
        gzip.compress(make_tar({"a.jsonl": make_jsonl(part)})) for part in (TEXTS[:1], TEXTS[1:])
    ]
    (tmp_path / "a.tar.gz").write_bytes(b"".join(halves))
    assert read_texts(tmp_path / "a.tar.gz") == TEXTS


def test_a_glob_follows_symlinks_and_skips_hidden_directories(tmp_path):
    for name in ("c/a", "c/.git/b", "c/__MACOSX/c", "elsewhere/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(name)
    for link in ("c/link", "c/same"):
        (tmp_path / link).symlink_to(tmp_path / "elsewhere")
    assert (
        read_texts(tmp_path / "c/**/*.txt") == read_texts(tmp_path / "c") == ["c/a", "elsewhere/d"]
    )


def test_the_digest_changes_with_the_target_of_a_symlink(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.text.files.listing._REHASH_BELOW", 0)
    (tmp_path / "link.txt").symlink_to(tmp_path / "target")
    digests = set()
    for timestamp, text in enumerate(("one", "two")):
        (tmp_path / "target").write_text(text)
        os.utime(tmp_path / "target", (timestamp, timestamp))
        digests.add(find_files([str(tmp_path / "link.txt")], Counter())[0].digest)
    assert len(digests) == 2


def test_only_the_text_column_of_parquet_is_converted(tmp_path):
    out_of_range_timestamps = pyarrow.array([2**62] * 3, pyarrow.timestamp("ms"))
    parquet.write_table(
        pyarrow.table({"when": out_of_range_timestamps, "Text": TEXTS}), tmp_path / "a.parquet"
    )
    assert read_texts(tmp_path / "a.parquet") == TEXTS
