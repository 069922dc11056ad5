import json
import math
import random

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import UserError
from jaxllm.infer.harness import HarnessAdapter, run_tasks
from jaxllm.infer.model import load
from jaxllm.infer.scoring import Window, iter_sliding_windows, score_windows
from jaxllm.text.chat.chat_tokenizer import prepare_chat_tokenizer
from tests.hub.support import make_hf_model
from tests.support import get_small_tokenizer, make_documents, write_jsonl


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """A transformers model, and the directory in which it is saved."""
    directory = tmp_path_factory.mktemp("model")
    return make_hf_model(directory, "gpt2"), directory


def compute_reference_logprobs(reference_model, token_ids):
    logits = reference_model(torch.tensor([token_ids[:-1]])).logits[0]
    return logits.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]]


def write_task_file(data_path, name, output_type, **settings):
    """Writes an lm-eval task over the JSON Lines file `data_path`, and returns its path."""
    directory = data_path.parent
    task = {
        "task": name,
        "output_type": output_type,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
        "test_split": "test",
    }
    task_path = directory / f"{name}.yaml"
    task_path.write_text(yaml.safe_dump(task | settings))
    return str(task_path)


def run_reference_task(reference_adapter, task_path, **options):
    import lm_eval

    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    evaluation = lm_eval.simple_evaluate(
        reference_adapter, tasks=[task_path], task_manager=manager, bootstrap_iters=0, **options
    )
    return evaluation["results"]


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 12))
def test_sliding_windows_score_each_token_once_with_full_context(length, context, stride):
    windows = list(iter_sliding_windows(range(length), context, min(stride, context)))
    scored_tokens = [token for window in windows for token in window.tokens[-window.scored_count :]]
    assert scored_tokens == list(range(1, length))
    assert all(len(window.tokens) == min(length, context + 1) for window in windows)


@pytest.mark.parametrize("device_count", [1, 4])
def test_the_loss_matches_transformers(saved_model, tmp_path, use_devices, device_count):
    use_devices(device_count)
    reference_model, directory = saved_model
    model = load(directory)
    texts = make_documents(7, words=(1, 50))
    token_losses = []
    for text in texts:
        token_ids = [model.tokenizer.bos_id, *model.tokenizer.encode(text), model.tokenizer.eos_id]
        for index in range(1, len(token_ids)):
            # With a stride of 1, each token is predicted from the 16 before it.
            window_ids = token_ids[max(0, index - 16) : index + 1]
            logprobs = compute_reference_logprobs(reference_model, window_ids)
            token_losses.append(-logprobs[-1].item())
    loss = sum(token_losses) / len(token_losses)
    byte_count = len("".join(texts).encode())
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": sum(token_losses) / math.log(2) / byte_count,
        "tokens": len(token_losses),
    }
    actual = model.evaluate(write_jsonl(tmp_path / "text.jsonl", texts), context=16, stride=1)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_windows_with_a_common_prefix_match_independent_scoring(tmp_path, family):
    reference_model = make_hf_model(tmp_path, family)
    rng = random.Random(0)
    windows = []
    for question_length in (1, 2, 3, 30, 30, 150):
        question = rng.choices(range(300), k=question_length)
        for answer_length in (2, 1, 9, 3):
            answer = rng.choices(range(300), k=answer_length)
            windows.append(Window(question + answer, answer_length))
    greedy_token = reference_model(torch.tensor([question])).logits[0, -1].argmax().item()
    windows.append(Window([*question, greedy_token], 1))

    scores = score_windows(load(tmp_path).on_devices, windows)

    expected = [
        compute_reference_logprobs(reference_model, token_ids)[-scored_count:].sum().item()
        for token_ids, scored_count in windows
    ]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-3)
    assert [score.is_greedy for score in scores] == [False] * 24 + [True]


def test_evaluate_rejects_an_oversized_context_and_a_blank_file(saved_model, tmp_path):
    _, directory = saved_model
    model = load(directory)
    blank_path = write_jsonl(tmp_path / "text.jsonl", [" "])
    with pytest.raises(UserError, match="model's 160"):
        model.evaluate(blank_path, context=200)
    with pytest.raises(UserError, match="no text"):
        model.evaluate(blank_path)


@pytest.mark.slow
def test_task_files_match_the_transformers_adapter_of_lm_eval(saved_model, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    _, directory = saved_model
    model = load(directory)
    records = []
    for index, text in enumerate(make_documents(12, words=(4, 200))):
        greedy_answer = model.generate(text[:30], max_tokens=4, temperature=0, stop="\n")
        record = {
            "text": text,
            "start": text[:30],
            "answer": greedy_answer if index % 2 else "no",
            "choices": ["cat", "dog"],
            "gold": index % 2,
        }
        records.append(record)
    data_path = tmp_path / "records.jsonl"
    data_path.write_text("\n".join(map(json.dumps, records)))
    generation_kwargs = {"until": ["\n"], "max_gen_toks": 4}
    task_settings = {
        "loglikelihood": {"doc_to_text": "text", "doc_to_target": " the cat"},
        "multiple_choice": {
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        },
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "start",
            "doc_to_target": "answer",
            "generation_kwargs": generation_kwargs,
        },
    }
    task_paths = {
        name: write_task_file(data_path, name, output_type=name, **settings)
        for name, settings in task_settings.items()
    }

    actual = run_tasks(model, list(task_paths.values()))

    for name, metric in (
        ("loglikelihood", "perplexity"),
        ("multiple_choice", "acc"),
        ("loglikelihood_rolling", "bits_per_byte"),
    ):
        # For a rolling task HFLM always prepends BOS, and with `add_bos_token` scores a second.
        add_bos_token = name != "loglikelihood_rolling"
        reference_adapter = HFLM(str(directory), device="cpu", add_bos_token=add_bos_token)
        expected = run_reference_task(reference_adapter, task_paths[name])[name][f"{metric},none"]
        assert actual[name][metric] == pytest.approx(expected, rel=1e-4), name

    requests = [
        Instance("generate_until", {}, (record["start"], generation_kwargs), 0)
        for record in records
    ]
    reference_adapter = HFLM(str(directory), device="cpu", add_bos_token=True)
    # jaxllm drops an incomplete last character.
    expected_texts = [text.rstrip("\ufffd") for text in reference_adapter.generate_until(requests)]
    assert HarnessAdapter(model).generate_until(requests) == expected_texts
    assert actual["generate_until"]["exact_match"] == 0.5


@pytest.mark.slow
def test_a_task_with_the_chat_template_matches_the_transformers_adapter_of_lm_eval(tmp_path):
    from lm_eval.models.huggingface import HFLM

    make_hf_model(tmp_path, spare_rows=2)
    prepare_chat_tokenizer(get_small_tokenizer(), "chatml", {}).save(tmp_path)
    data_path = write_jsonl(tmp_path / "records.jsonl", make_documents(4, words=(2, 6)))
    task_path = write_task_file(
        data_path, "custom", "loglikelihood", doc_to_text="text", doc_to_target="the cat"
    )
    reference_adapter = HFLM(str(tmp_path), device="cpu")
    reference_results = run_reference_task(
        reference_adapter, task_path, num_fewshot=1, apply_chat_template=True
    )
    expected = reference_results["custom"]["perplexity,none"]
    actual = run_tasks(load(tmp_path), [task_path], shots=1, chat=True)["custom"]["perplexity"]
    assert actual == pytest.approx(expected, rel=1e-4)
