import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import jaxllm
from tests.curate.planted import make_prose
from tests.support import read_metrics

SCRIPT = Path(__file__).parents[1] / "scripts/end_to_end.sh"


@pytest.mark.slow
def test_a_directory_of_text_becomes_a_chat_model_that_transformers_runs(tmp_path):
    rng = random.Random(0)
    text_directory = tmp_path / "my text"
    output_directory = tmp_path / "my runs"
    text_directory.mkdir()
    for index in range(60):
        text = make_prose(rng, chinese=index % 2 == 1)
        (text_directory / f"{index}.txt").write_text(text, encoding="utf-8")
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [SCRIPT, text_directory, output_directory, "smallest"]
    process = subprocess.run(command, env=os.environ | {"PATH": search_path}, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()[-3000:]

    for run_name, step_count in {"base": 10, "sft": 5, "dpo": 5, "grpo": 2}.items():
        assert read_metrics(output_directory / run_name)[-1]["step"] == step_count
    first_dpo_record = read_metrics(output_directory / "dpo")[0]
    assert first_dpo_record["loss"] == pytest.approx(math.log(2), abs=1e-5)
    base_metrics = json.loads((output_directory / "base-eval.json").read_text())
    assert base_metrics["loss"] < math.log(512)

    messages = [{"role": "user", "content": "Largest of 3 8 1 5?"}]
    pipeline = transformers.pipeline("text-generation", str(output_directory / "model"))
    [reference] = pipeline(messages, max_new_tokens=4, do_sample=False, return_tensors=True)
    prompt_tokens = pipeline.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    expected_tokens = reference["generated_token_ids"][len(prompt_tokens) :]
    model = jaxllm.load(output_directory / "grpo")
    [completion] = model.complete([messages], max_tokens=4, temperature=0)
    assert completion.tokens
    assert completion.tokens == expected_tokens[: len(completion.tokens)]
