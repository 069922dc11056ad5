"""Plans the points of a sweep: its grid combinations, and the model sizes for each budget."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxllm import storage
from jaxllm.config import Config
from jaxllm.config.sweep import SweepConfig
from jaxllm.errors import UserError
from jaxllm.model.accounting import count_flops_per_token
from jaxllm.model.execution import Execution
from jaxllm.model.spec import ModelSpec

_SIZE_RATIO = 1.8  # between consecutive model sizes of one budget
_MIN_STEPS = 20


class Point(NamedTuple):
    name: str
    config: Config
    settings: dict[str, Any]  # its values in the grid
    budget: float | None


class ModelSize(NamedTuple):
    settings: dict[str, Any]
    parameter_count: int
    flops_per_token: int

    def build_config(self, base_config: Config, budget: float) -> Config:
        """Returns `base_config` with this model, and a run length that uses `budget` FLOPs."""
        token_count = math.ceil(budget / self.flops_per_token)
        return base_config.replace(self.settings | {"train.tokens": token_count})


def plan_points(base_config: Config, sweep: SweepConfig, vocab_size: int) -> list[Point]:
    """Lists the runs of a sweep.

    Returns:
        One point for each combination of the grid. With `sweep.budgets`, each combination has
        `sweep.sizes` points for each budget instead.

    Raises:
        UserError: A budget is too small for `sweep.sizes` model sizes.
    """
    points = []
    for values in itertools.product(*sweep.grid.values()):
        settings = dict(zip(sweep.grid, values, strict=True))
        config = base_config.replace(settings)
        label = _format_label(settings)
        if not sweep.budgets:
            points.append(Point(label, config, settings, None))
        for budget in sweep.budgets:
            for size in _select_model_sizes(config, vocab_size, budget, sweep):
                point_config = size.build_config(config, budget)
                model = point_config.model
                name = f"{label}-{budget:g}-w{model.hidden_size}-l{model.num_layers}".lstrip("-")
                points.append(Point(name, point_config, settings, budget))
    return list({point.name: point for point in points}.values())


def count_matmul_parameters(model_spec: ModelSpec) -> int:
    """Counts the LM head but not the embedding lookup, so that a token costs about 6 N FLOPs."""
    return sum(
        model_spec.count_active_params(name)
        for name, param_spec in model_spec.param_specs.items()
        if param_spec.role == "matrix" or name == "embedding"
    )


def iter_model_sizes(config: Config, vocab_size: int) -> Iterator[ModelSize]:
    """Yields an infinite series of growing models, all with the head size of `config.model`.

    Depth is proportional to width up to the size of `config.model`, and to its square root above.
    """
    model = config.model
    seq_len = config.data.seq_len
    assert seq_len
    kv_head_count = 1
    while True:
        scale = kv_head_count / model.kv_heads
        head_count = kv_head_count * model.num_heads // model.kv_heads
        settings = {
            "model.hidden_size": head_count * (model.hidden_size // model.num_heads),
            "model.intermediate_size": max(8, round(model.mlp_size * scale / 8) * 8),
            "model.num_layers": max(1, round(model.num_layers * min(scale, scale**0.5))),
            "model.num_heads": head_count,
            "model.num_kv_heads": kv_head_count,
        }
        scaled_model = config.replace(settings | {"model.vocab_size": vocab_size}).model
        model_spec = ModelSpec(scaled_model, Execution(scan=True))
        flops_per_token = count_flops_per_token(model_spec, seq_len)
        yield ModelSize(settings, count_matmul_parameters(model_spec), flops_per_token)
        kv_head_count += 2 ** max(0, kv_head_count.bit_length() - 4)  # 8 steps for each doubling


def _select_model_sizes(
    config: Config, vocab_size: int, budget: float, sweep: SweepConfig
) -> list[ModelSize]:
    """Returns `sweep.sizes` models, spaced geometrically around the estimated optimum."""
    estimated_optimum = math.sqrt(budget / (6 * sweep.tokens_per_parameter))
    middle_index = (sweep.sizes - 1) / 2
    targets = [
        estimated_optimum * _SIZE_RATIO ** (index - middle_index) for index in range(sweep.sizes)
    ]
    assert config.train.batch_size and config.data.seq_len
    min_tokens = _MIN_STEPS * config.train.batch_size * config.data.seq_len
    candidates: list[ModelSize] = []
    for size in iter_model_sizes(config, vocab_size):
        if budget / size.flops_per_token < min_tokens:
            break
        candidates.append(size)
        if size.parameter_count > targets[-1] and len(candidates) >= sweep.sizes:
            break
    if len(candidates) < sweep.sizes:
        raise UserError(
            f"A budget of {budget:g} FLOPs trains only {len(candidates)} model sizes for "
            f"{_MIN_STEPS} steps, not {sweep.sizes}. Raise it, or lower train.batch_size, "
            "sweep.sizes or the head size."
        )
    selected = []
    for target in targets:
        nearest = min(candidates, key=lambda size: abs(math.log(size.parameter_count / target)))
        candidates.remove(nearest)
        selected.append(nearest)
    return sorted(selected, key=lambda size: size.parameter_count)


def _format_label(settings: dict[str, Any]) -> str:
    """Returns a directory name that depends only on `settings`, so that a grid can be extended."""
    label = "-".join(f"{key}={value}" for key, value in settings.items())
    sanitized = re.sub(r"[^\w.=+-]+", "_", label)[:100]
    if sanitized == label:
        return label
    return f"{sanitized}-{storage.compute_fingerprint(label)[:6]}"
