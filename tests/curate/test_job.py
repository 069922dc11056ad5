import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxllm import UserError, storage
from jaxllm.cli import app
from jaxllm.config.curate import CurateConfig
from jaxllm.curate import job, stages
from jaxllm.curate.job import curate
from tests.curate.planted import make_junk, make_near_copy, make_prose, read_documents
from tests.support import write_jsonl

ROOT = Path(__file__).parents[2]


@pytest.fixture
def crawl(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PART_SIZE", 40_000)
    rng = random.Random(0)
    good = [
        make_prose(rng, index % 2) + "\nAll rights reserved by the publisher."
        for index in range(60)
    ]
    texts = (
        good
        + good[:9]
        + [make_near_copy(text, 0.9, rng) for text in good[9:20]]
        + [*make_junk(good[0], rng).values()]
    )
    texts += ["", "<script>alert(1)</script> me@example.com"]
    rng.shuffle(texts)
    write_jsonl(tmp_path / "crawl/a.jsonl", texts[:70])
    write_jsonl(tmp_path / "crawl/b.jsonl", texts[70:])
    return tmp_path / "crawl"


def read_all_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_the_command_accounts_for_every_document_and_does_not_modify_its_input(crawl, tmp_path):
    original_input = read_all_files(crawl)
    out = tmp_path / "out"
    (tmp_path / "settings.yaml").write_text("rules: {min_words: 10}")
    arguments = [
        "curate",
        str(crawl),
        "--out",
        str(out),
        "--config",
        str(tmp_path / "settings.yaml"),
        "--json",
    ]
    result = CliRunner().invoke(app, [*arguments, "--set", "annotate=true"], catch_exceptions=False)
    summary = json.loads(result.stdout)
    kept = read_documents(out / "kept")
    removed = read_documents(out / "removed")
    assert read_all_files(crawl) == original_input
    assert (summary["documents"], summary["kept"], len(kept)) == (97, 60, 60)
    assert sum(summary["removed"].values()) == len(removed) == 37
    assert len({record["curation"]["source"] for record in kept + removed}) == 97
    assert CurateConfig.load(out / "config.yaml") == CurateConfig.load(
        rules={"min_words": 10}, annotate=True
    )
    page = (out / "report.html").read_text()
    assert all(f'<h2 id="{record["curation"]["reason"]}">' in page for record in removed)
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "me@example.com" not in page


def test_the_output_does_not_depend_on_the_number_of_workers(crawl, tmp_path):
    for count in (1, 2):
        curate(crawl, tmp_path / str(count), workers=count)
    assert len(list((tmp_path / "1/kept").iterdir())) > 2
    assert read_all_files(tmp_path / "1") == read_all_files(tmp_path / "2")


def test_a_repeatedly_interrupted_job_writes_the_same_files(crawl, tmp_path, monkeypatch):
    curate(crawl, tmp_path / "uninterrupted")
    write_atomically = storage.write_atomically
    remaining_writes = iter(())

    def write_or_interrupt(path):
        if next(remaining_writes, None) is None:
            raise KeyboardInterrupt
        return write_atomically(path)

    monkeypatch.setattr(storage, "write_atomically", write_or_interrupt)
    # A job that restarted from the beginning would never finish within seven writes.
    for attempt in range(40):
        remaining_writes = iter(range(7))
        try:
            curate(crawl, tmp_path / "resumed")
        except KeyboardInterrupt:
            continue
        assert attempt > 4
        break
    assert read_all_files(tmp_path / "resumed") == read_all_files(tmp_path / "uninterrupted")


def test_only_a_repaired_file_is_read_again(crawl, tmp_path, monkeypatch):
    (crawl / "b.jsonl").write_text('{"text": ')
    with pytest.raises(UserError, match=r"b\.jsonl, line 1"):
        curate(crawl, tmp_path / "out")
    write_jsonl(crawl / "b.jsonl", ["Repaired."])
    opened = []
    original_read_documents = stages.read_documents

    def record_and_read(file, *arguments):
        opened.append(file.name)
        return original_read_documents(file, *arguments)

    monkeypatch.setattr(stages, "read_documents", record_and_read)
    assert curate(crawl, tmp_path / "out")["documents"] == 71
    assert opened == [str(crawl / "b.jsonl")]


def test_results_are_never_overwritten(crawl, tmp_path):
    out = tmp_path / "out"
    summary = curate(crawl, out)
    original_output = read_all_files(out)
    assert curate(crawl, out) == summary
    with pytest.raises(UserError, match="not from these files and settings"):
        curate(crawl, out, {"mask": []})
    with pytest.raises(UserError, match="is inside the output directory"):
        curate(out / "kept", out)
    assert read_all_files(out) == original_output


def test_a_change_to_the_target_of_a_symlink_is_detected(tmp_path):
    target = write_jsonl(tmp_path / "target.jsonl", ["One."])
    link = tmp_path / "link.jsonl"
    link.symlink_to(target)
    os.utime(target, (0, 0))
    curate(link, tmp_path / "out")
    write_jsonl(target, ["Two."])
    with pytest.raises(UserError, match="not from these files and settings"):
        curate(link, tmp_path / "out")


def test_a_full_disk_is_reported(crawl, tmp_path, monkeypatch):
    def raise_disk_full(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(storage, "write_atomically", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        curate(crawl, tmp_path / "out")


def test_unread_evaluation_files_and_fields_are_reported(run_curation, tmp_path, capsys):
    write_jsonl(tmp_path / "sets/a.jsonl", [make_prose(random.Random(0))])
    (tmp_path / "sets/b.xlsx").touch()
    with pytest.raises(UserError, match="field 'anwser'"):
        run_curation(
            ["a"],
            overlap={"files": str(tmp_path / "sets"), "fields": ["text", "anwser"]},
            languages="en, zh",
        )
    assert "unknown format are not read" in capsys.readouterr().err


def test_an_empty_file_gives_an_empty_corpus(run_curation):
    assert run_curation([])[2]["documents"] == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dedup.naer=0.9", "Did you mean dedup.near"),
        ("quality.positive=a.txt", "either `positive` and `negative`"),
        ("data.seq_len=8", "is for training"),
    ],
)
def test_an_invalid_setting_is_reported(setting, message):
    with pytest.raises(UserError, match=message):
        CurateConfig.load(None, setting)


def test_a_missing_extra_is_reported_with_the_install_command(crawl, tmp_path):
    code = "import sys; sys.modules['rensa'] = None; from jaxllm.cli import main; main()"
    command = [sys.executable, "-c", code, "curate", crawl, "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert 'pip install ".[curate]"' in process.stderr


@pytest.mark.slow
def test_two_ray_nodes_write_the_same_files(crawl, tmp_path):
    probe = "unshare --map-root-user --net --pid --mount-proc --fork ip link set lo up"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    curate(crawl, tmp_path / "local")
    code = (
        "import os, sys, ray; from jaxllm.curate import job; job.PART_SIZE = 40_000\n"
        "job.curate(sys.argv[1], sys.argv[2], ray=os.environ['RAY_ADDRESS'])\n"
        "ray.init(); assert len(ray.nodes()) == 2 and 'jax' not in sys.modules"
    )
    command = [
        ROOT / "scripts/two_ray_nodes.sh",
        sys.executable,
        "-c",
        code,
        crawl,
        tmp_path / "ray",
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"PATH": path}
    )
    assert process.returncode == 0, process.stderr
    assert read_all_files(tmp_path / "ray") == read_all_files(tmp_path / "local")


def test_an_existing_curation_field_is_preserved_and_no_is_parsed_as_norwegian(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"text": make_prose(random.Random(0), 0), "curation": "first pass"})
    )
    curate(tmp_path / "a.jsonl", tmp_path / "out", CurateConfig.load(None, "languages=[no, zh]"))
    [annotation] = [record["curation"] for record in read_documents(tmp_path / "out/removed")]
    assert (annotation["reason"], annotation["earlier"]) == ("language", "first pass")


def test_foreign_files_in_the_output_directory_are_preserved(crawl, tmp_path):
    foreign_files = ("a/.work/notes", "b/.job", "c/.lock")
    for name in foreign_files:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("mine")
    curate(crawl, tmp_path / "a", workers=1)
    for name in "bc":
        with pytest.raises(UserError, match="jaxllm did not write it"):
            curate(crawl, tmp_path / name)
    assert [(tmp_path / name).read_text() for name in foreign_files] == ["mine"] * 3
