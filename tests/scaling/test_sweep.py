import pytest

from jaxllm import UserError
from jaxllm.config.sweep import load_sweep
from jaxllm.model.accounting import count_flops_per_token
from jaxllm.model.spec import ModelSpec
from jaxllm.scaling.points import plan_points
from jaxllm.scaling.sweep import run_sweep
from tests.support import TINY


def test_a_grid_is_split_between_workers_and_diverged_runs_are_excluded(corpus, tmp_path, capsys):
    def run_worker(*settings):
        grid = (
            "sweep.grid.optimizer.lr=[1e-4, 1e-2, 1e30]",
            "train.steps=12",
            f"out={tmp_path / 'sweep'}",
        )
        return run_sweep(*load_sweep(None, *TINY, f"data.train={corpus}", *grid, *settings))

    assert run_worker("sweep={workers: 2, index: 1}")["unfinished"] == 2
    summary = run_worker("sweep={workers: 2, index: 0}")
    assert [bool(point["diverged"]) for point in summary["points"]] == [False, False, True]
    assert summary["best"]["settings"] == {"optimizer.lr": "1e-2"}
    assert "diverged" in (tmp_path / "sweep/report.html").read_text()
    capsys.readouterr()
    assert run_worker() == summary
    assert "step 1/" not in capsys.readouterr().err
    with pytest.raises(UserError, match=r"train\.steps was 12"):
        run_worker("train.steps=13")


def test_every_point_uses_its_budget_and_keeps_the_head_size():
    config, sweep = load_sweep("124m", "sweep.budgets=[1e18, 1e19]")
    points = plan_points(config, sweep, 50_304)
    assert len(points) == 10
    for point in points:
        model = point.config.replace({"model.vocab_size": 50_304}).model
        flops = count_flops_per_token(ModelSpec(model), 1024) * point.config.train.tokens
        assert flops == pytest.approx(point.budget)
        assert model.head_size == 64
    middle_config = points[2].config
    tokens_per_parameter = 6 * middle_config.train.tokens**2 / 1e18
    assert tokens_per_parameter == pytest.approx(20, rel=0.4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed=1", "nothing to sweep"),
        ("sweep.grid.optimizer.rl=[1, 2]", "Did you mean optimizer.lr"),
        ("sweep.budgets=[1e6]", "trains only 0 model sizes"),
    ],
)
def test_an_invalid_sweep_is_reported(setting, message):
    with pytest.raises(UserError, match=message):
        plan_points(*load_sweep("10m", setting), 8192)


def test_a_grid_may_vary_the_length_and_the_kind_of_tokenizer(corpus, tmp_path):
    grid = (
        "sweep.grid={train.tokens: [1000], tokenizer.kind: [byte, bpe]}",
        "tokenizer.vocab_size=null",
    )
    summary = run_sweep(
        *load_sweep(None, *TINY, f"data.train={corpus}", *grid, f"out={tmp_path / 'sweep'}")
    )
    byte, bpe = summary["points"]
    assert bpe["parameters"] > byte["parameters"]
