import datetime
import gzip
import json
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxllm import UserError
from jaxllm.curate import read

NO_FILTERS = {"rules": {"enabled": False}, "dedup": {"exact": False, "near": None}}
PAGE = """<!DOCTYPE html><html><head><meta charset="{}"><title>Site</title>\
<script>var a;</script></head><body>
<nav>Home About</nav><div><ul><li><a href="/a">News</a><li><a href="/b">Sport</a></ul></div>
<div class="with-menu"><div><h1><a href="/">河流</a></h1></div>
<p>The&nbsp;river &amp; its <a href="/c">bridge</a> are old.</p>
<ul><li>这条河发源于城北的山中。</li></ul></div>\
<div class="cookie-bar">Accept</div><footer>© Site</footer></body>"""
MAIN_TEXT = ["河流", "The river & its bridge are old.", "这条河发源于城北的山中。"]


def get_nonblank_lines(record):
    return [line.strip() for line in record["text"].splitlines() if line]


def make_figure(text):
    from matplotlib.figure import Figure

    figure = Figure()
    figure.text(0.1, 0.5, text)
    return figure


def make_warc_record(kind, payload, content_type="application/http; msgtype=response"):
    header = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Record-ID: <urn:uuid:1>\r\n"
        "WARC-Date: 2024-05-18T01:58:10Z\r\n"
        f"WARC-Target-URI: http://example.com/\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(payload)}\r\n\r\n"
    )
    return header.encode() + payload + b"\r\n\r\n"


def make_response_record(body, headers="Content-Type: text/html", status="200 OK"):
    return make_warc_record("response", f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
def test_the_main_text_of_a_page_is_extracted_without_menus(run_curation, tmp_path, encoding):
    path = tmp_path / "PAGE.HTM"
    path.write_bytes(PAGE.format("gb2312").replace("\n", "\r\n").encode(encoding))
    assert [get_nonblank_lines(record) for record in run_curation(path, **NO_FILTERS)[0]] == [
        MAIN_TEXT
    ]


def test_content_with_boilerplate_markup_is_kept(run_curation, tmp_path):
    path = tmp_path / "a.php?p=1.html"
    path.write_text(
        f'<?xml version="1.0"?><html><head><title/></head><body><p>{"Long text. " * 30}</p>'
        '<section id="social-impact"><h2>2. Social impact</h2><p>It was large.</p></section>'
        '<section id="social"><h2>Follow us</h2></section><button>Print</button>'
        "<blockquote><p>Because.</p><footer>A poet</footer></blockquote>"
    )
    assert get_nonblank_lines(run_curation(path, **NO_FILTERS)[0][0])[1:] == [
        "2. Social impact",
        "It was large.",
        "Because.",
        "A poet",
    ]


def test_an_html_file_is_decoded_with_the_configured_encoding(run_curation, tmp_path):
    path = tmp_path / "a.html"
    path.write_bytes("<p>学习</p>".encode("gb18030"))  # also valid as UTF-8
    assert run_curation(path, data={"encoding": "gb18030"}, **NO_FILTERS)[0][0]["text"] == "学习"


def test_a_row_with_blank_text_uses_its_html_column(run_curation, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,html\n,<p>One\nTwo,<p>Other\n")
    assert [record["text"] for record in run_curation(path, **NO_FILTERS)[0]] == ["One", "Two"]


def test_pages_in_a_field_in_an_archive_and_pdf_files_are_read(run_curation, tmp_path):
    directory = tmp_path / "in"
    directory.mkdir()
    (directory / "a.jsonl").write_text(json.dumps({"id": 7, "html": PAGE}))
    with zipfile.ZipFile(directory / "b.zip", "w") as archive:
        archive.writestr("site/index.html", PAGE)
        archive.writestr("site/logo.png", b"\x89PNG")
    make_figure("A stone bridge\nwas built in 1742.").savefig(directory / "c.pdf")
    (directory / "d.pdf").write_bytes((directory / "c.pdf").read_bytes()[:300])
    (directory / "e.docx").write_bytes(b"PK")
    kept, removed, summary = run_curation(directory, **NO_FILTERS)
    assert [get_nonblank_lines(record) for record in kept] == [
        MAIN_TEXT,
        MAIN_TEXT,
        ["A stone bridge", "was built in 1742."],
    ]
    assert kept[0].keys() == {"id", "text"}
    assert [(record["source"][-5:], record["curation"]["reason"]) for record in removed] == [
        ("d.pdf", "unreadable")
    ]
    assert summary["skipped"] == {
        "file of unknown format (e.docx)": 1,
        "file of unknown format (logo.png)": 1,
    }


def test_each_record_of_a_crawl_is_a_document_or_is_counted(run_curation, tmp_path):
    compressed = gzip.compress(PAGE.encode())
    records = [
        make_warc_record("warcinfo", b"software: test", "application/warc-fields"),
        make_response_record(PAGE.encode("gb18030"), "Content-Type: text/html; charset=GBK"),
        make_response_record(
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(compressed), compressed),
            "Content-Type: text/html\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked",
        ),
        make_response_record(b"Not found", status="404 Not Found"),
        make_response_record(b"\x89PNG", "Content-Type: image/png"),
        make_response_record(
            b"not gzip at all", "Content-Type: text/html\r\nContent-Encoding: gzip"
        ),
        make_warc_record("conversion", "\n".join(MAIN_TEXT).encode(), "text/plain"),
    ]
    path = tmp_path / "crawl.warc.gz"
    path.write_bytes(b"".join(map(gzip.compress, records)))
    kept, _, summary = run_curation(path, **NO_FILTERS)
    assert [(record["url"], get_nonblank_lines(record)) for record in kept] == [
        ("http://example.com/", MAIN_TEXT)
    ] * 3
    assert summary["removed"] == {"unreadable": 1}
    assert summary["documents"] + sum(summary["skipped"].values()) == len(records)

    for name, content in {
        "truncated.warc": b"".join(records)[:-20],
        "truncated.warc.gz": path.read_bytes()[:-20],
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=f"Cannot read .*{name}"):
            run_curation(tmp_path / name)


def test_other_fields_are_preserved(run_curation, tmp_path):
    record = {
        "id": 2**70,
        "content": "Some text",
        "meta": {"tags": ["é", None, "\ud800"], "score": 0.1},
    }
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert [list(kept.items()) for kept in run_curation(tmp_path / "a.jsonl", **NO_FILTERS)[0]] == [
        list(record.items())
    ]
    (tmp_path / "b.csv").write_bytes("\ufeffID;Text\r\n007;学习\r\n".encode("gb18030"))
    assert run_curation(tmp_path / "b.csv", data={"encoding": "gb18030"}, **NO_FILTERS)[0] == [
        {"ID": "007", "Text": "学习"}
    ]
    parquet.write_table(
        pa.table({"body": ["a"], "day": [datetime.date(2024, 1, 2)]}), tmp_path / "c.parquet"
    )
    assert run_curation(tmp_path / "c.parquet", data={"text_field": "body"}, **NO_FILTERS)[0] == [
        {"body": "a", "day": "2024-01-02"}
    ]


def test_a_document_over_the_length_limit_is_rejected(run_curation, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "MAX_DOCUMENT_CHARACTERS", 100)
    (tmp_path / "book.txt").write_text("word " * 30)
    with pytest.raises(UserError, match=r"book\.txt.*longer than 100 characters"):
        run_curation(tmp_path / "book.txt")


def test_a_bom_overrides_the_configured_encoding_and_an_undecodable_page_is_removed(
    run_curation, tmp_path
):
    directory = tmp_path / "in"
    directory.mkdir()
    (directory / "a.html").write_bytes("<p>café</p>".encode("utf-16"))
    (directory / "b.html").write_bytes(b"<p>caf\x81</p>")
    kept, removed, _ = run_curation(directory, data={"encoding": "cp1252"}, **NO_FILTERS)
    assert [record["text"] for record in kept] == ["café"]
    assert removed[0]["curation"]["reason"] == "unreadable"
