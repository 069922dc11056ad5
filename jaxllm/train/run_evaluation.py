"""Evaluates a run on all of its validation sets, and generates its text samples."""

from jaxllm.hub.load import get_context_length
from jaxllm.infer.model import Model
from jaxllm.model.spec import Params
from jaxllm.train.components import ComputeMetrics, ShouldStop
from jaxllm.train.engine import Engine
from jaxllm.train.setup.resolved_run import ResolvedRun

_MAX_SAMPLE_TOKENS = 48


def validate_run(
    setup: ResolvedRun,
    engine: Engine,
    params: Params,
    compute_metrics: ComputeMetrics | None = None,
    should_stop: ShouldStop = lambda: False,
) -> dict[str, float]:
    """Evaluates `params` on the run's validation data and on `data.eval_sets`.

    Returns:
        The `eval_METRIC` values and each set's `eval_SET_METRIC` values, or nothing if
        `should_stop` returned True.
    """
    assert setup.eval
    tokenizer = setup.corpus.tokenizer
    metrics = engine.validate(params, setup.eval, tokenizer, compute_metrics, should_stop)
    if not metrics:
        return {}
    for set_name, batches in setup.eval_sets.items():
        engine.components.preparer.prepare_eval_data(engine, setup.context, params, batches)
        set_metrics = engine.validate(params, batches, tokenizer, should_stop=should_stop)
        if not set_metrics:
            return {}
        for key, value in set_metrics.items():
            metrics[key.replace("eval_", f"eval_{set_name}_", 1)] = value
    return metrics


def get_rollout_samples(engine: Engine) -> list[str]:
    rollouts = engine.components.rollouts
    return rollouts.samples if rollouts else []


def generate_samples(setup: ResolvedRun, engine: Engine, params: Params) -> list[str]:
    """Completes `train.sample_prompts` with a fixed seed, so that steps are comparable.

    Returns:
        Each prompt with its completion. If the setting is unset, a run with rollouts gives
        the samples of its last step instead.
    """
    config = setup.config
    prompts = config.train.sample_prompts
    if prompts is None:
        if get_rollout_samples(engine):
            return get_rollout_samples(engine)
        prompts = list(setup.objective.evaluation.sample_prompts)
    if not prompts or config.model.labels:
        return []

    tokenizer = setup.corpus.tokenizer
    context_length = get_context_length(config)
    max_prompt_length = max(len(tokenizer.encode(prompt)) for prompt in prompts)
    max_tokens = min(context_length - 1 - max_prompt_length, _MAX_SAMPLE_TOKENS)
    if max_tokens < 1:
        return ["(train.sample_prompts fill the whole context)"]
    model = Model(engine.get_device_model(params, tokenizer, context_length))
    completions = model.complete(prompts, max_tokens=max_tokens, seed=0, batch_size=len(prompts))
    return [
        prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)
    ]
