import jax
import numpy as np
import pytest

from jaxllm import Trainer, UserError
from tests.support import make_tiny_config


def measure_activation_change(corpus, hidden_size, *settings):
    """Returns the std of the change over three steps in the logits and in the MLP's output."""
    head_count = hidden_size // 16
    config = make_tiny_config(
        corpus,
        f"model={{hidden_size: {hidden_size}, intermediate_size: {2 * hidden_size}}}",
        f"model={{num_layers: 1, num_heads: {head_count}, num_kv_heads: {head_count}}}",
        *settings,
    )
    trainer = Trainer(config)
    engine = trainer.engine
    batch = trainer.batch(1)

    @jax.jit
    def compute_activations(params):
        model = engine.step.spec.build(params)
        block = model.layers[0]
        embeddings = params["embedding"][batch["tokens"]]
        hidden_states = model(batch["tokens"], batch["segments"], batch["positions"])
        return model.logits(hidden_states), block.mlp(block.mlp_norm(embeddings))

    state = engine.init_state()
    initial_activations = compute_activations(state.params)
    for step in (1, 2, 3):
        state, _ = engine.train(state, engine.load_batch(trainer.setup.train, step), step, 3e-3)
    activation_pairs = zip(compute_activations(state.params), initial_activations, strict=True)
    return np.array([np.std(final - initial) for final, initial in activation_pairs])


def measure_change_ratios(corpus, *settings):
    """Returns the changes at hidden size 512, relative to those at 64."""
    large_model_changes = measure_activation_change(corpus, 512, *settings)
    return large_model_changes / measure_activation_change(corpus, 64, *settings)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_with_mup_activation_changes_are_independent_of_the_hidden_size(corpus, optimizer):
    ratios = measure_change_ratios(corpus, "optimizer.mup_width=64", f"optimizer.name={optimizer}")
    assert ((ratios > 0.5) & (ratios < 1.5)).all(), ratios


def test_without_mup_activation_changes_grow_with_the_hidden_size(corpus):
    assert (measure_change_ratios(corpus) > 4).all()


def test_mup_rejects_tied_embeddings(corpus):
    config = make_tiny_config(corpus, "optimizer.mup_width=16", "model.tie_embeddings=true")
    with pytest.raises(UserError, match="tie_embeddings=false"):
        Trainer(config).evaluate()
