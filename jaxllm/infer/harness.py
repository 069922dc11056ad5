"""Runs the tasks of lm-eval, which is an optional dependency, on a model."""

import contextlib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# `datasets` reads this on import. By default it sends a request even when it loads a local file.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

import lm_eval
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from jaxllm.console import log_warning, show_progress
from jaxllm.errors import UserError
from jaxllm.infer.model import Model, Options
from jaxllm.infer.scoring import Score, Window, iter_sliding_windows, score_windows
from jaxllm.text.chat.conversations import Conversation

_PROMPTS_PER_CHUNK = 1024
_DEFAULT_MAX_TOKENS = 256
_DEFAULT_SAMPLING_PARAMS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_SUPPORTED_GENERATION_KWARGS = {*_DEFAULT_SAMPLING_PARAMS, "until", "max_gen_toks", "do_sample"}


def run_tasks(
    model: Model,
    tasks: Sequence[str],
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
) -> dict[str, dict[str, float]]:
    """Evaluates `model` on lm-eval tasks.

    Args:
        model: the model to evaluate.
        tasks: names of lm-eval's tasks, or paths of YAML task files.
        shots: the number of few-shot examples, or None for each task's default.
        limit: the maximum number of questions per task.
        chat: whether to render the prompts with the chat template.

    Returns:
        The metrics of each task, by task name.
    """
    # lm-eval would fork, which can deadlock a process with JAX's threads.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    task_names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(task_names))
    unknown_names = [name for name in task_names if name not in manager.all_tasks]
    if unknown_names:
        raise UserError(
            f"{', '.join(unknown_names)} is not a task or a task file. "
            "`lm-eval ls tasks` lists the tasks."
        )
    with contextlib.redirect_stdout(sys.stderr):
        top_level_tasks = _load_top_level_tasks(manager, tasks)
        evaluation = lm_eval.simple_evaluate(
            HarnessAdapter(model, chat),
            tasks=top_level_tasks,
            task_manager=manager,
            num_fewshot=shots,
            limit=limit,
            log_samples=False,
            bootstrap_iters=1000,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat,
        )
    return {task: _extract_metrics(result) for task, result in evaluation["results"].items()}


def _load_top_level_tasks(manager: TaskManager, tasks: Sequence[str]) -> list[Any]:
    """Returns the loaded groups and tasks that are not members of a group."""
    try:
        loaded = manager.load(list(tasks))
    except Exception as error:  # invalid files and failed downloads raise many types
        raise UserError(
            f"Cannot load {', '.join(tasks)}: {error}. Check the task and its data."
        ) from None
    member_names = {name for members in loaded["group_map"].values() for name in members}
    groups_and_tasks = loaded["groups"] | loaded["tasks"]
    return [task for name, task in groups_and_tasks.items() if name not in member_names]


def _extract_metrics(result: dict[str, Any]) -> dict[str, float]:
    """Selects the numeric entries of a task's result, whose keys are "metric,filter"."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in result.items()
        if "," in key and value != "N/A"
    }


class HarnessAdapter(TemplateLM):
    """Implements lm-eval's model interface, which dictates the public method names."""

    tokenizer_name = "jaxllm"  # a key of lm-eval's request cache, which is disabled

    def __init__(self, model: Model, chat: bool = False) -> None:
        super().__init__()
        self._model = model
        self._tokenizer = model.tokenizer
        self._context_length = model.on_devices.context_length
        self._chat = model.prompter.chat if chat else None

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        bos_id = self._tokenizer.bos_id
        return self.eot_token_id if bos_id is None else bos_id

    def chat_template(self, chat_template: bool | str = False) -> str:
        return str(self._tokenizer.settings["chat_template"])

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        assert self._chat
        return self._chat.render_prompt(Conversation(chat_history, [], None, {}))

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string)
        if self._chat:  # the rendered template already contains BOS
            (encoding,) = self._chat.markers.encode([(string, [])])
            return encoding.ids.tolist()
        token_ids = self._tokenizer.encode(string)
        if self._tokenizer.bos_id is None:
            return token_ids
        return [self._tokenizer.bos_id, *token_ids]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[Score]:
        max_answer_length = max((len(answer_ids) for _, _, answer_ids in requests), default=0)
        if max_answer_length > self._context_length:
            raise UserError(
                f"An answer of {max_answer_length} tokens exceeds the context of "
                f"{self._context_length}. Choose another task."
            )
        sequences = [
            (prompt_ids or [self.prefix_token_id]) + answer_ids
            for _, prompt_ids, answer_ids in requests
        ]
        sequences = _truncate_left(sequences, self._context_length + 1)
        windows = [
            Window(token_ids, len(answer_ids))
            for token_ids, (_, _, answer_ids) in zip(sequences, requests, strict=True)
        ]
        return score_windows(self._model.on_devices, windows)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        stride = self._context_length  # windows do not overlap, as in lm-eval's built-in adapters
        windows = []
        window_counts = []
        for request in requests:
            token_ids = [self.prefix_token_id, *self._tokenizer.encode(request.args[0])]
            request_windows = list(iter_sliding_windows(token_ids, self._context_length, stride))
            windows += request_windows
            window_counts.append(len(request_windows))
        logprobs = (score.logprob for score in score_windows(self._model.on_devices, windows))
        return [sum(itertools.islice(logprobs, count)) for count in window_counts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        encode = self.tok_encode if self._chat else self._model.prompter.encode
        request_groups = itertools.groupby(requests, key=lambda request: request.args[1])
        with show_progress(len(requests), min_interval_seconds=30) as update_progress:
            for generation_kwargs, group in request_groups:
                options = _to_options(generation_kwargs)
                prompt_ids = _truncate_left(
                    [encode(request.args[0]) for request in group],
                    options.get_max_prompt_length(self._context_length),
                )
                for chunk in itertools.batched(prompt_ids, _PROMPTS_PER_CHUNK):
                    continuations = [not self._chat] * len(chunk)
                    indices = range(len(texts), len(texts) + len(chunk))
                    completions = self._model.complete_ids(chunk, continuations, indices, options)
                    texts += [completion.text for completion in completions]
                    update_progress(len(texts), f"Answered {len(texts):,} of {len(requests):,}")
        return texts


def _truncate_left(sequences: list[list[int]], max_length: int) -> list[list[int]]:
    """Keeps the last `max_length` tokens of each sequence, with a warning if any is longer."""
    truncated_count = sum(len(token_ids) > max_length for token_ids in sequences)
    if truncated_count:
        log_warning(
            f"{truncated_count:,} of {len(sequences):,} prompts are truncated from the left "
            "to fit the model's context."
        )
    return [token_ids[-max_length:] for token_ids in sequences]


def _to_options(generation_kwargs: dict[str, Any]) -> Options:
    """Sets every sampling parameter, as a model's defaults would make scores incomparable."""
    kwargs: dict[str, Any] = dict(normalize_gen_kwargs(generation_kwargs, _DEFAULT_MAX_TOKENS))
    unsupported_names = sorted(kwargs.keys() - _SUPPORTED_GENERATION_KWARGS)
    if unsupported_names:
        raise UserError(
            f"The task samples with {', '.join(unsupported_names)}, which jaxllm does not support. "
            "Choose another task."
        )
    sampling_params: dict[str, Any] = {
        name: kwargs.get(name, default) for name, default in _DEFAULT_SAMPLING_PARAMS.items()
    }
    return Options(kwargs["max_gen_toks"], stop=kwargs["until"], seed=0, **sampling_params)
