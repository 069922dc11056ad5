"""`jaxllm predict` and `jaxllm eval`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxllm.cli.common import AsJson, print_result, translate_setting_names
from jaxllm.cli.model_options import (
    ComputeDtype,
    DataOverrides,
    Encoding,
    ModelSource,
    Step,
    load_data_config,
)
from jaxllm.cli.plugins import Plugins
from jaxllm.errors import UserError, require_extra

app = typer.Typer()


@app.command()
def predict(
    source: ModelSource,
    input_path: Annotated[
        str,
        typer.Argument(metavar="FILE", help="Texts: lines of text, or JSON Lines, CSV or Parquet."),
    ],
    output_path: Annotated[Path, typer.Option("--out", help="A new .jsonl or .csv file.")],
    field: Annotated[str | None, typer.Option(help="The field that contains the text.")] = None,
    copied_fields: Annotated[
        list[str] | None,
        typer.Option("--keep", help="A field to copy, such as an id; may be repeated."),
    ] = None,
    encoding: Encoding = "utf-8",
    overrides: DataOverrides = None,
    dtype: ComputeDtype = "auto",
    step: Step = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Label each text in a file with a classifier."""
    from jaxllm.infer.classifier import check_output_path, classify_files, read_texts
    from jaxllm.infer.model import load
    from jaxllm.text.diagnostics import log_skipped

    check_output_path(output_path)
    data_config = load_data_config(overrides, encoding, field)
    copied_fields = copied_fields or []
    skipped: Counter[str] = Counter()
    # A first pass counts the records, and fails on an invalid one before the model is loaded.
    with translate_setting_names():
        text_count = sum(1 for _ in read_texts(input_path, data_config, copied_fields, skipped))
    log_skipped(skipped, input_path)
    if not text_count:
        raise UserError(f"{input_path} contains no texts. Check the file.")
    model = load(source, step, dtype)
    records = read_texts(input_path, data_config, copied_fields, Counter())
    label_counts = classify_files(model.on_devices, records, text_count, output_path)
    result = {
        "out": str(output_path),
        "texts": text_count,
        "labels": dict(label_counts.most_common()),
    }
    print_result(result, as_json)


@app.command("eval")
def evaluate(
    source: ModelSource,
    data: Annotated[
        str | None,
        typer.Option(help="Text, chats or pairs to score: a file, a glob or a directory."),
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(help="Comma-separated lm-eval tasks, or their YAML files.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(help="The window length for --data; by default the model's, up to 2,048."),
    ] = None,
    stride: Annotated[
        int | None, typer.Option(help="The offset between windows; by default half of --context.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="The field of --data that contains the text.")
    ] = None,
    encoding: Encoding = "utf-8",
    overrides: DataOverrides = None,
    reference: Annotated[
        str | None, typer.Option(help="The reference MODEL for pairs; by default the run's init.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Render the prompts of --tasks with the chat template.")
    ] = False,
    shots: Annotated[
        int | None, typer.Option(min=0, help="The number of few-shot examples per question.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The maximum number of questions per task.")
    ] = None,
    dtype: ComputeDtype = "auto",
    step: Step = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Measure the loss on your text, chats or preferences, or accuracy on benchmarks."""
    if not data and not tasks:
        raise UserError("There is nothing to evaluate. Pass --data FILE, --tasks NAME, or both.")
    if tasks:
        require_extra("lm_eval", "eval", "--tasks")
    from jaxllm.infer.model import load

    model = load(source, step, dtype)
    metrics: dict[str, Any] = {}
    if data:
        from jaxllm.tasks.shared.preference_eval import evaluate_preferences

        data_config = load_data_config(overrides, encoding, field)
        with translate_setting_names():
            metrics = evaluate_preferences(model.on_devices, data, data_config, reference) or {}
            if not metrics:  # `data` contains no preferences
                data_settings = data_config.model_dump(exclude_unset=True)
                metrics = model.evaluate(data, context=context, stride=stride, **data_settings)
    if tasks:
        from jaxllm.infer.harness import run_tasks

        task_names = [task.strip() for task in tasks.split(",") if task.strip()]
        for task, task_metrics in run_tasks(model, task_names, shots, limit, chat).items():
            metrics |= {f"{task}/{name}": value for name, value in task_metrics.items()}
    print_result(metrics, as_json)
