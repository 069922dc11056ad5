"""Scaling laws, fitted as in Hoffmann et al., 2022 (arXiv 2203.15556)."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import optimize, special

MIN_POINTS = 8
_HUBER_DELTA = 1e-3
_BOOTSTRAP_SAMPLE_COUNT = 200
# The optimizer's variables are (log E, log A, a, log B, b), for centered logs of N, D and L.
_BOUNDS = ([-12, -12, 0, -12, 0], [2, 2, 3, 2, 3])
_INITIAL_VALUES = ([-2, -0.4], [-3, -1], [0.2, 0.6], [-3, -1], [0.2, 0.6])


class ScalingLaw(NamedTuple):
    """L(N, D) = E + A / N^a + B / D^b, for N parameters and D tokens."""

    E: float
    A: float
    a: float
    B: float
    b: float

    def predict_loss(self, parameters: ArrayLike, tokens: ArrayLike) -> NDArray:
        parameter_term = self.A / np.asarray(parameters) ** self.a
        token_term = self.B / np.asarray(tokens) ** self.b
        return self.E + parameter_term + token_term


class ScalingFit(NamedTuple):
    law: ScalingLaw
    bootstrap_laws: list[ScalingLaw]


def compute_confidence_interval(bootstrap_values: ArrayLike) -> list[float]:
    """Returns the bounds of the 90% percentile interval."""
    return np.quantile(np.asarray(bootstrap_values), [0.05, 0.95]).tolist()


def fit_law(
    parameters: Sequence[float], tokens: Sequence[float], losses: Sequence[float]
) -> ScalingFit:
    """Fits the law by minimizing the Huber loss of log L, which is robust to outliers.

    Args:
        parameters: [runs] The number of parameters of each run.
        tokens: [runs] The number of training tokens of each run.
        losses: [runs] The final validation loss of each run.

    Returns:
        The law fitted to all runs, and those fitted to bootstrap samples of the runs.
    """
    log_values = np.log(np.array([parameters, tokens, losses], float))
    # Centering makes the exponents nearly independent of their coefficients.
    log_means = log_values.mean(1)
    log_values -= log_means[:, None]

    results = (
        _minimize_huber_loss(log_values, start) for start in itertools.product(*_INITIAL_VALUES)
    )
    solution = min(results, key=lambda result: result.cost).x
    rng = np.random.default_rng(0)
    bootstrap_laws = []
    for indices in rng.integers(len(losses), size=(_BOOTSTRAP_SAMPLE_COUNT, len(losses))):
        result = _minimize_huber_loss(log_values[:, indices], solution)
        bootstrap_laws.append(_convert_to_law(result.x, log_means))
    return ScalingFit(_convert_to_law(solution, log_means), bootstrap_laws)


def _minimize_huber_loss(log_values: NDArray, start: Sequence[float]) -> optimize.OptimizeResult:
    log_parameters, log_tokens, log_losses = log_values

    def compute_log_terms(variables: NDArray) -> NDArray:
        log_e, log_a, a, log_b, b = variables
        constant_term = np.full_like(log_parameters, log_e)
        return np.stack([constant_term, log_a - a * log_parameters, log_b - b * log_tokens])

    def compute_residuals(variables: NDArray) -> NDArray:
        return np.logaddexp.reduce(compute_log_terms(variables)) - log_losses

    def compute_jacobian(variables: NDArray) -> NDArray:
        weight_e, weight_a, weight_b = special.softmax(compute_log_terms(variables), axis=0)
        columns = [weight_e, weight_a, -weight_a * log_parameters, weight_b, -weight_b * log_tokens]
        return np.stack(columns, axis=1)

    return optimize.least_squares(
        compute_residuals, start, compute_jacobian, _BOUNDS, loss="huber", f_scale=_HUBER_DELTA
    )


def _convert_to_law(variables: NDArray, log_means: NDArray) -> ScalingLaw:
    """Undoes the centering and the logarithms of the optimizer's variables."""
    log_e, log_a, a, log_b, b = variables
    mean_log_parameters, mean_log_tokens, mean_log_loss = log_means
    log_coefficients = np.array(
        [log_e, log_a + a * mean_log_parameters, log_b + b * mean_log_tokens]
    )
    E, A, B = np.exp(mean_log_loss + log_coefficients).tolist()
    return ScalingLaw(E, A, float(a), B, float(b))


def find_isoflop_minimum(
    parameters: Sequence[float], losses: Sequence[float]
) -> tuple[float, float] | None:
    """Fits a parabola in log N to the runs of one compute budget.

    Returns:
        The number of parameters and the loss at its minimum, or None unless there are runs on both
        sides of the minimum.
    """
    best_size = parameters[int(np.argmin(losses))]
    if len(set(parameters)) < 3 or best_size in (min(parameters), max(parameters)):
        return None
    log_sizes = np.log(parameters)
    coefficients = np.polyfit(log_sizes, losses, 2)
    vertex = -coefficients[1] / (2 * coefficients[0])
    if coefficients[0] <= 0 or not log_sizes.min() < vertex < log_sizes.max():
        return None
    return float(np.exp(vertex)), float(np.polyval(coefficients, vertex))
