from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import Config, Trainer, UserError
from jaxllm.data.layouts.example_layouts import (
    choose_bucket_lengths,
    choose_packing_length,
    pack_best_fit,
)
from jaxllm.data.prepare import shard_writer
from tests.chats import make_assistant_message, make_chats, make_user_message, write_records
from tests.support import get_small_tokenizer

LAYOUTS = ("packed", "grouped", "padded")


@pytest.fixture
def resolve_sft_run(tmp_path):
    get_small_tokenizer().save(tmp_path / "tokenizer")

    def resolve(records, *settings):
        path = write_records(tmp_path / "data.jsonl", records)
        base_settings = (
            "objective=sft",
            f"tokenizer.path={tmp_path}/tokenizer",
            f"data.train={path}",
            "data.eval_fraction=0",
            "train.batch_size=4",
        )
        return Trainer(Config.load(None, *base_settings, *settings)).setup

    return resolve


def decode_examples(run, batches, steps=None):
    """Returns the full text and the trained text of each example. The default is one epoch."""
    decode = run.corpus.tokenizer.decode
    examples = []
    for step in steps or range(1, batches.steps_per_epoch + 1):
        batch = batches.get_batch(step)
        assert not batch["weights"][batch["segments"] == 0].any()
        for index, segment_ids in enumerate(batch["segments"]):
            for segment_id in range(1, segment_ids.max() + 1):
                tokens, targets, weights, positions = (
                    batch[name][index, segment_ids == segment_id]
                    for name in ("tokens", "targets", "weights", "positions")
                )
                assert positions.tolist() == list(range(len(tokens)))
                assert (tokens[1:] == targets[:-1]).all()
                full_text = decode([tokens[0], *targets], True)
                trained_text = decode(targets[weights > 0].tolist(), True)
                examples.append((full_text, trained_text))
    return examples


def render_chatml(record):
    turns = [(turn["role"], f"{turn['content']}<|im_end|>") for turn in record["messages"]]
    full_text = "<|startoftext|>" + "".join(f"<|im_start|>{role}\n{text}\n" for role, text in turns)
    trained_text = "".join(text for role, text in turns if role == "assistant")
    return full_text, trained_text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_epochs_have_each_example_twice_with_loss_on_replies(resolve_sft_run, layout):
    records = make_chats(41)
    run = resolve_sft_run(records, f"data.layout={layout}", "train.epochs=2")
    examples = decode_examples(run, run.train, range(1, run.steps + 1))
    assert Counter(examples) == {render_chatml(record): 2 for record in records}
    assert examples[:41] != examples[41:]
    assert Counter(examples[:41]) == Counter(examples[41:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_local_batches_concatenate_to_the_global_batch(resolve_sft_run, layout):
    global_batches = resolve_sft_run(make_chats(41), f"data.layout={layout}").train
    host_batches = resolve_sft_run(make_chats(41), f"data.layout={layout}").train
    for step in (25, 3, 11):
        shards = [host_batches.get_batch(step, range(start, start + 2)) for start in (0, 2)]
        for name, expected in global_batches.get_batch(step).items():
            actual = np.concatenate([shard[name] for shard in shards])
            np.testing.assert_array_equal(actual, expected)


def test_packing_and_grouping_reduce_padding(resolve_sft_run):
    rng = np.random.default_rng(0)
    records = [
        {"prompt": str(index), "completion": "the " * int(rng.lognormal(3, 1) % 200 + 1)}
        for index in range(600)
    ]
    padding_fractions = {}
    for layout in LAYOUTS:
        batches = resolve_sft_run(records, f"data.layout={layout}").train
        steps = range(1, batches.steps_per_epoch + 1)
        segment_arrays = [batches.get_batch(step)["segments"] for step in steps]
        padding_masks = [segments[segments.any(1)].ravel() == 0 for segments in segment_arrays]
        padding_fractions[layout] = np.concatenate(padding_masks).mean()
        assert len({segments.shape for segments in segment_arrays}) <= 4
    assert padding_fractions["packed"] < 0.03
    assert padding_fractions["grouped"] < padding_fractions["padded"] / 2


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80))
def test_best_fit_overfills_no_sequence_and_leaves_no_mergeable_pair(lengths):
    packed_lengths = np.sort(np.bincount(pack_best_fit(np.array(lengths), 50), lengths))
    assert packed_lengths[0] > 0
    assert packed_lengths[-1] <= 50
    assert len(packed_lengths) == 1 or packed_lengths[0] + packed_lengths[1] > 50


def test_bucket_lengths_match_worked_examples():
    lengths = np.repeat([7, 15, 16, 30, 100, 117], [50, 50, 50, 50, 1, 1])
    assert choose_bucket_lengths(lengths, 118) == [8, 16, 32, 118]
    assert choose_bucket_lengths(np.repeat([56, 64], [1, 99]), 64) == [64]


def test_packing_length_fits_examples_of_equal_length():
    assert choose_packing_length(np.full(60, 250), 384, 1024) == 512
    assert choose_packing_length(np.full(60, 380), 384, 1024) == 384


def test_examples_of_one_prompt_are_in_one_split_for_any_seed_and_length(resolve_sft_run):
    records = [
        {"prompt": f"Question {index % 30}", "completion": f"reply {index}"} for index in range(120)
    ]
    run = resolve_sft_run(records, "data.eval_fraction=0.2")
    train_prompts, eval_prompts = (
        {text.split("<|im_end|>")[0] for text, _ in decode_examples(run, batches)}
        for batches in (run.train, run.eval)
    )
    assert len(eval_prompts) in (5, 6)
    assert len(train_prompts) == 30 - len(eval_prompts)
    assert not train_prompts & eval_prompts
    other_run = resolve_sft_run(
        records, "data.eval_fraction=0.2", "seed=5", "data.seq_len=200", "data.layout=grouped"
    )
    actual = sorted(decode_examples(other_run, other_run.eval))
    assert actual == sorted(decode_examples(run, run.eval))


def test_overlong_examples_are_dropped_truncated_or_rejected(resolve_sft_run):
    long_reply = {"prompt": "a", "completion": "the " * 300}
    long_prompt = {"prompt": "the " * 300, "completion": "a"}
    short_records = [{"prompt": str(index), "completion": "b"} for index in range(40)]
    records = [long_reply, long_prompt, *short_records]
    assert resolve_sft_run(records).config.data.seq_len > 300
    assert resolve_sft_run(records, "data.seq_len=64").skipped == {"example over 64 tokens": 2}

    run = resolve_sft_run(records, "data.seq_len=64", "data.overlong=truncate")
    assert run.skipped == {"example over 64 tokens": 1, "the end of an example over 64 tokens": 1}
    replies = [reply for _, reply in decode_examples(run, run.train)]
    assert sum(reply.startswith("the the") and "<|im_end|>" not in reply for reply in replies) == 1
    with pytest.raises(UserError, match="2 of the 42 examples"):
        resolve_sft_run(records, "data.seq_len=64", "data.overlong=error")

    mostly_long = [long_reply] * 200 + short_records[:5]
    with pytest.raises(UserError, match=r"200 of the 205 .* data.overlong"):
        resolve_sft_run(mostly_long, "data.seq_len=64")
    run = resolve_sft_run(mostly_long, "data.seq_len=64", "data.overlong=drop")
    assert len(decode_examples(run, run.train)) == 5
    with pytest.raises(UserError, match="nothing to learn"):
        resolve_sft_run([long_prompt], "data.seq_len=64", "data.overlong=truncate")


def test_untrainable_records_are_counted_and_alone_are_an_error(resolve_sft_run):
    untrainable_records = [
        {"messages": [make_user_message("a")]},
        {"prompt": "a", "completion": " "},
        {"messages": [make_assistant_message("Hello")]},
    ]
    run = resolve_sft_run([*untrainable_records, *make_chats(3)])
    assert run.skipped == {"no reply to learn": 1, "empty reply": 1, "reply without a prompt": 1}
    with pytest.raises(UserError, match=r"nothing to learn from .*empty reply"):
        resolve_sft_run(untrainable_records)


def test_changed_template_or_argument_rebuilds_the_store(resolve_sft_run, tmp_path):
    template = tmp_path / "custom.jinja"
    body = (
        "{{ '+' if flag else '-' }}"
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    for prefix, flag, expected in (("A", "true", "A+"), ("B", "true", "B+"), ("B", "false", "B-")):
        template.write_text(prefix + body)
        run = resolve_sft_run(
            make_chats(2), f"data.chat_template={template}", f"data.template_args.flag={flag}"
        )
        full_text, _ = decode_examples(run, run.train)[0]
        assert full_text.startswith(expected)


def test_interrupted_build_resumes_to_the_same_store(resolve_sft_run, monkeypatch, tmp_path):
    records = [{"messages": []}, *make_chats(30)]
    expected = resolve_sft_run(records).corpus.train[0].store
    monkeypatch.setenv("JAXLLM_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(shard_writer, "SHARD_DOCUMENTS", 7)
    commit = shard_writer.ShardWriter.commit

    def commit_and_interrupt(self, cursor):
        commit(self, cursor)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_writer.ShardWriter, "commit", commit_and_interrupt)
        resolve_sft_run(records)
    actual = resolve_sft_run(records).corpus.train[0].store
    assert actual.checksum == expected.checksum
    assert actual.skipped == expected.skipped
    np.testing.assert_array_equal(
        actual.read_tokens(0, len(actual)), expected.read_tokens(0, len(expected))
    )
