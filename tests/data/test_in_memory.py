import datetime
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest

from jaxllm import Config, Trainer, UserError
from jaxllm.data.prepare.in_memory import to_paths
from jaxllm.runs.run_directory import RunDirectory
from jaxllm.tasks import get_objective
from jaxllm.text.diagnostics import remove_diagnostics
from jaxllm.text.files.listing import find_files
from tests.data.support import CHATML
from tests.support import make_documents


def test_data_frame_drops_arrow_nulls_and_keeps_dates():
    arguments = np.array([{"day": datetime.date(2020, 1, 2), "ticker": None}])
    path = Path(to_paths(pandas.DataFrame({"features": [1], "calls": [arguments]})))
    assert json.loads(path.read_text()) == {"features": 1, "calls": [{"day": "2020-01-02"}]}


def test_validation_duplicates_of_training_examples_are_removed_and_counted():
    texts = make_documents(30, words=(4, 8))
    records = [{"prompt": text, "completion": "the cat"} for text in texts]
    config = Config.load(None, "objective=sft", "tokenizer.vocab_size=288")
    run = Trainer(config, train_data=records[:26], eval_data=records[23:]).setup
    assert run.skipped == {"copy of a training example, in data.eval": 3}
    assert len(run.eval.sources[0].examples) == 4


def test_missing_answer_is_rejected_and_blank_reply_is_skipped():
    skipped = Counter()

    def encode_records(records, *settings):
        [file] = find_files([to_paths(records)], Counter())
        config = Config.load(None, "init=x", *settings)
        encoder = get_objective(config).dataset_format.build_encoder(CHATML, config)
        return list(encoder.iter_documents(file, skipped))

    prompts = [{"prompt": "1?", "answer": 1}, {"prompt": "2?"}]
    with pytest.raises(UserError, match="line 2: there is no 'answer'"):
        encode_records(prompts, "objective=grpo", "grpo.rewards=final_number")
    pairs = [{"prompt": "Hi", "chosen": "", "rejected": "yes"}]
    assert encode_records(pairs, "objective=dpo") == []
    assert remove_diagnostics(skipped) == {"pair with a side that has no reply": 1}


@pytest.mark.parametrize(
    ("settings", "record"),
    [
        (["data.text_field=Body"], {"Body": "TEXT", "trainable": True}),
        (
            ["objective=sft", "data.fields.completion=a"],
            {"Prompt": "TEXT", "context": "b", "system": "c", "a": "d"},
        ),
        (
            ["objective=classify", "model.labels=[a,b]"],
            {"premise": "TEXT", "hypothesis": "b", "category": "a"},
        ),
    ],
)
def test_cache_contains_only_fields_that_training_reads(tmp_path, cache, settings, record):
    template = json.dumps(record | {"ssn": "SECRET"})
    lines = [template.replace("TEXT", text) + "\n" for text in make_documents(20)]
    (tmp_path / "a.jsonl").write_text("".join(lines))
    config = Config.load(None, "tokenizer.vocab_size=288", *settings)
    memory_run = Trainer(config, map(json.loads, lines)).setup
    file_run = Trainer(config, tmp_path / "a.jsonl").setup
    assert memory_run.corpus.train[0].store.checksum == file_run.corpus.train[0].store.checksum
    cached_files = [path for path in cache.rglob("*") if path.is_file()]
    assert not [path for path in cached_files if b"SECRET" in path.read_bytes()]


def test_run_stored_with_unfiltered_records_resolves_to_the_same_path(tmp_path):
    records = [{"body": "the cat", "id": 7}]
    run = RunDirectory(tmp_path)
    (run.checkpoints / "5").mkdir(parents=True)
    unfiltered_path = to_paths(records)
    filtered_path = to_paths(records, {"body"})
    assert unfiltered_path != filtered_path
    for path in (unfiltered_path, filtered_path):
        saved_config = Config.load(None, data={"train": str(path), "text_field": "body"})
        run.config.write_text(saved_config.to_yaml())
        assert Trainer(Config.load(None, out=tmp_path), iter(records)).config.data.train == path


def test_error_names_the_record_instead_of_the_cache_file():
    with pytest.raises(UserError, match=r"^the data in memory, record 2: no field 'text'.*'body'"):
        _ = Trainer(Config(), [{"text": "the cat"}, {"body": "sat"}]).setup
