import numpy as np
import pytest

from jaxllm import Config
from jaxllm.scaling.analysis import analyze_results, recommend_config
from jaxllm.scaling.law import ScalingLaw, find_isoflop_minimum

# Hoffmann et al., 2022, equation 10.
CHINCHILLA = ScalingLaw(E=1.69, A=406.4, a=0.34, B=410.7, b=0.28)


def compute_optimal_size(budget):
    """Hoffmann et al., 2022, equation 4."""
    _, A, a, B, b = CHINCHILLA
    return (a * A / (b * B)) ** (1 / (a + b)) * (budget / 6) ** (b / (a + b))


def test_a_known_law_is_recovered_from_noisy_runs_with_outliers():
    rng = np.random.default_rng(0)
    results = []
    for budget in np.geomspace(1e16, 1e21, 8):
        for size in compute_optimal_size(budget) * np.geomspace(1 / 8, 8, 7):
            loss = CHINCHILLA.predict_loss(size, budget / 6 / size) * np.exp(rng.normal(0, 0.002))
            run = {
                "parameters": size,
                "tokens": budget / 6 / size,
                "eval_loss": float(loss),
                "budget": budget,
            }
            results.append(run | {"diverged": None, "settings": {}, "tokenizer": "one"})
    results[14]["eval_loss"] *= 1.1  # a loss spike from which the run did not recover
    results[30] |= {"diverged": "yes", "eval_loss": None}
    summary, fit = analyze_results(results)

    assert (fit.law.E, fit.law.a, fit.law.b) == pytest.approx((1.69, 0.34, 0.28), rel=0.03)
    assert pytest.approx((406.4, 410.7), rel=0.15) == (fit.law.A, fit.law.B)
    assert all(
        low < getattr(fit.law, name) < high for name, (low, high) in summary["intervals"].items()
    )
    assert summary["optimal_parameters"]["exponent"] == pytest.approx(0.28 / 0.62, abs=0.02)

    config, prediction = recommend_config(Config.load("124m"), 32_000, 1e20, fit)
    assert prediction["parameters"] == pytest.approx(compute_optimal_size(1e20), rel=0.25)
    assert prediction["loss"] == pytest.approx(
        CHINCHILLA.predict_loss(prediction["parameters"], config.train.tokens), rel=0.01
    )


def test_a_minimum_at_the_edge_of_the_range_is_rejected():
    assert find_isoflop_minimum([10, 100, 1000], [3, 2, 3]) == pytest.approx((100, 2))
    assert find_isoflop_minimum([10, 100, 1000], [4, 3, 2.9]) is None
