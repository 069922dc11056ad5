"""Sequence classification, compared with transformers, peft and scikit-learn."""

import csv
import json
import random

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

import jaxllm
from jaxllm import Config, Trainer, UserError
from jaxllm.tasks.classify import compute_class_metrics
from tests.chats import write_records
from tests.hub.support import make_hf_model
from tests.support import run_cli

TEXTS = ["the cat", "on a mat under the tree the dog sat", "天下 1984 <|pad|>", "=dog"]


def make_labelled_records(count, seed):
    """Returns records whose label is a word at a random position in the text."""
    rng = random.Random(seed)
    records = []
    for _ in range(count):
        words = rng.choices(["the", "sat", "ran", "on", "a"], k=rng.randint(1, 4))
        label = rng.choice(["cat", "dog", "tree"])
        words.append(label)
        records.append({"text": " ".join(rng.sample(words, len(words))), "animal": label})
    return records


def make_classifier_config(directory, *settings):
    return Config.load(
        None,
        "objective=classify",
        "data.label_field=animal",
        "data.eval_fraction=0",
        *settings,
        init=directory / "base",
        out=directory / "run",
    )


def compute_reference_logits(model, tokenizer_directory, padding_side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_directory, padding_side=padding_side
    )
    with torch.no_grad():
        return model.eval()(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.numpy()


def test_a_classifier_learns_and_its_predictions_match_transformers_and_the_cli(tmp_path):
    make_hf_model(tmp_path / "base")
    eval_records = make_labelled_records(37, 1)
    settings = ["train={steps: 120, batch_size: 16}", "optimizer.lr=3e-3"]
    config = make_classifier_config(tmp_path, *settings)
    trainer = Trainer(config, make_labelled_records(300, 0), eval_records)
    metrics = trainer.train()
    true_labels = [record["animal"] for record in eval_records]
    predicted_labels = [prediction["label"] for prediction in trainer.predict(eval_records)]
    assert metrics["eval_accuracy"] == accuracy_score(true_labels, predicted_labels) > 0.9
    expected_f1 = f1_score(true_labels, predicted_labels, average="macro")
    assert metrics["eval_macro_f1"] == pytest.approx(expected_f1)

    predictions = trainer.predict(TEXTS)
    export_directory = tmp_path / "run/hf"
    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        export_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    assert model.config.id2label == {0: "cat", 1: "dog", 2: "tree"}
    logits = [prediction["logits"] for prediction in predictions]
    for padding_side in ("right", "left"):
        reference_logits = compute_reference_logits(model, export_directory, padding_side)
        np.testing.assert_allclose(reference_logits, logits, atol=1e-4)
    pipeline = transformers.pipeline("text-classification", str(export_directory))
    assert pipeline(TEXTS) == [
        {"label": prediction["label"], "score": pytest.approx(prediction["score"], abs=1e-4)}
        for prediction in predictions
    ]

    input_records = [{"text": text, "id": len(text)} for text in [*TEXTS, ""]]
    input_path = write_records(tmp_path / "texts.jsonl", input_records)
    output_path = tmp_path / "out.csv"
    result = run_cli(
        "predict", export_directory, input_path, "--out", output_path, "--keep", "id", "--json"
    )
    assert json.loads(result.stdout)["texts"] == 5
    with output_path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "text", "label", "score"]
    ids, texts, labels, _ = map(list, zip(*rows, strict=True))
    assert ids == [str(record["id"]) for record in input_records]
    assert texts == [*TEXTS[:3], "'=dog", ""]  # a spreadsheet would evaluate "=dog"
    assert labels == [*(prediction["label"] for prediction in predictions), ""]

    missing_text_predictions = jaxllm.load(export_directory).classify([None, float("nan")])
    assert [prediction["label"] for prediction in missing_text_predictions] == [None, None]
    with pytest.raises(UserError, match="classifier"):
        jaxllm.load(tmp_path / "run").generate("the")


@pytest.mark.slow
def test_a_gpt2_classifier_with_lora_loads_as_a_peft_adapter_and_merged(tmp_path, use_devices):
    use_devices(2)
    make_hf_model(tmp_path / "base", "gpt2")
    config = make_classifier_config(
        tmp_path,
        "lora.rank=2",
        "train={steps: 4, batch_size: 6, micro_batch_size: 2}",
        "optimizer.lr=0.02",
        "data.layout=padded",
    )
    trainer = Trainer(config, make_labelled_records(30, 0))
    trainer.train()
    logits = [prediction["logits"] for prediction in trainer.predict(TEXTS)]

    export_directory = tmp_path / "run/hf"
    merged_model = transformers.AutoModelForSequenceClassification.from_pretrained(export_directory)
    merged_logits = compute_reference_logits(merged_model, export_directory)
    np.testing.assert_allclose(merged_logits, logits, atol=1e-4)
    adapter_directory = trainer.export(tmp_path / "adapter", format="peft")
    peft_model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        adapter_directory, num_labels=3, pad_token_id=merged_model.config.pad_token_id
    )
    peft_logits = compute_reference_logits(peft_model, adapter_directory)
    np.testing.assert_allclose(peft_logits, logits, atol=1e-4)

    records = [{"text": text, "animal": "dog"} for text in TEXTS]
    label_ids = torch.ones(4, dtype=int)
    expected_loss = torch.nn.functional.cross_entropy(torch.tensor(logits), label_ids).item()
    assert trainer.evaluate(records)["eval_loss"] == pytest.approx(expected_loss, abs=1e-4)


def test_labels_are_names_or_integers_and_a_truncated_text_keeps_its_label(tmp_path):
    make_hf_model(tmp_path / "base")

    def make_records(labels):
        return [{"text": "the cat " * 9, "animal": label} for label in labels]

    def set_up(data, *settings, **options):
        config = make_classifier_config(tmp_path, "data.shuffle=false", *settings)
        return Trainer(config, data, **options).setup

    records = make_records([10, "2", 2.0, " 0 ", None, ""])
    setup = set_up(records, "data.seq_len=4", "data.overlong=truncate")
    batch = setup.train.get_batch(1)
    assert setup.config.model.labels == ("0", "2", "10")
    assert setup.skipped["no label"] == 2
    assert batch["targets"][batch["weights"] > 0].tolist() == [2, 1, 1, 0]
    assert batch["weights"][:4, 3].all()

    features = datasets.Features(
        text=datasets.Value("string"), animal=datasets.ClassLabel(names=["yak", "ant"])
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "animal": [1, 0, -1]}, features)
    setup = set_up(dataset)
    batch = setup.train.get_batch(1)
    assert setup.config.model.labels == ("yak", "ant")
    assert batch["targets"][batch["weights"] > 0].tolist() == [1, 0]

    for labels, message in (
        (["a", "a"], "two labels or more"),
        ([0.5, 1], "integer"),
        ([[0, 1]], "one name"),
    ):
        with pytest.raises(UserError, match=message):
            set_up(make_records(labels))
    with pytest.raises(UserError, match="record 1: the label 'c' is not among"):
        set_up(make_records(["a", "b"]), eval_data=[{"text": "a", "animal": "c"}])
    with pytest.raises(UserError, match=r"'text', 'animal'\. Set data\.label_field"):
        set_up(make_records(["a", "b"]), "data.label_field=null")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=30))
def test_the_metrics_match_scikit_learn(label_pairs):
    predicted_labels, true_labels = np.array(label_pairs).T
    expected = {
        "accuracy": accuracy_score(true_labels, predicted_labels),
        "macro_f1": f1_score(true_labels, predicted_labels, average="macro"),
    }
    assert compute_class_metrics(predicted_labels, true_labels) == pytest.approx(expected)
