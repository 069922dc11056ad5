"""Named validation sets, and the report of a branched run."""

import shutil

import pytest

from jaxllm import Config, Trainer
from jaxllm.runs import checkpoint, report
from tests.support import make_documents, make_tiny_config, write_jsonl

SHORT_RUN = ("train.steps=2", "train.log_every=1", "train.sample_prompts=[]")


@pytest.mark.slow
def test_fine_tuning_reports_the_loss_on_each_named_set_of_texts_or_chats(tmp_path, corpus):
    text_path = write_jsonl(tmp_path / "text.jsonl", make_documents(9, 5))
    chat_path = tmp_path / "chat.jsonl"
    chat_path.write_text('{"prompt": "a", "completion": "cat"}')
    base_trainer = Trainer(make_tiny_config(corpus, *SHORT_RUN, out=tmp_path / "base"))
    base_trainer.train()

    chats = [
        {"prompt": str(index), "completion": reply}
        for index, reply in enumerate(make_documents(30, 1, (2, 5)))
    ]
    config = Config.load(
        None,
        *SHORT_RUN,
        "objective=sft",
        f"init={tmp_path}/base",
        "data.seq_len=64",
        f"data.eval_sets={{text: {text_path}, chat: {chat_path}}}",
        out=tmp_path / "tuned",
    )
    trainer = Trainer(config, chats)
    last_record = trainer.train()
    first_record = trainer.run.read_metrics()[0]
    base_text_loss = base_trainer.evaluate(text_path)["eval_loss"]
    assert first_record["initial_eval_text_loss"] == pytest.approx(base_text_loss, rel=0.02)
    chat_loss = trainer.evaluate(chat_path)["eval_loss"]
    assert last_record["eval_chat_loss"] == pytest.approx(chat_loss, rel=1e-4)
    assert 'alt="eval_text_loss"' in trainer.run.report.read_text()


def test_a_named_set_excludes_duplicates_of_training_examples(tmp_path, corpus):
    path = write_jsonl(tmp_path / "custom.jsonl", [make_documents(60)[3], "the cat"])
    setup = Trainer(make_tiny_config(corpus, f"data.eval_sets.custom={path}")).setup
    expected_token_count = len(setup.corpus.tokenizer.encode("the cat")) + 1
    assert setup.eval_sets["custom"].token_count == expected_token_count
    assert setup.skipped == {"copy of a training example, in data.eval_sets.custom": 1}


@pytest.mark.slow
def test_a_branch_reports_its_parents_steps_and_checksums_its_last_checkpoint_once(
    tmp_path, corpus, monkeypatch
):
    parent_directory = tmp_path / "parent"
    parent_config = make_tiny_config(corpus, *SHORT_RUN, "checkpoint.every=1", out=parent_directory)
    Trainer(parent_config).train()

    checksummed_directories = []
    compute_checksums = checkpoint._compute_checksums

    def record_checksums(directory, names, *arguments):
        if names:
            checksummed_directories.append(directory)
        return compute_checksums(directory, names, *arguments)

    monkeypatch.setattr(checkpoint, "_compute_checksums", record_checksums)
    settings = [f"resume_from={parent_directory}/checkpoints/1", "train.steps=2"]
    branch = Trainer(Config.load(None, *settings, out=tmp_path / "branch"))
    branch.train()
    assert len(checksummed_directories) == 2  # the parent's, and the branch's when it is saved

    shutil.rmtree(parent_directory)
    charted_records = {}

    def record_chart(key, all_series):
        charted_records[key] = all_series[0].records
        return ""

    monkeypatch.setattr(report, "_render_chart", record_chart)
    report.write_report(branch.run)
    assert [record["step"] for record in charted_records["loss"]] == [1, 2]
