"""Evaluates a model on preference data, with the loss that it was trained with."""

import dataclasses

from numpy.typing import NDArray

from jaxllm.config import Config, DataConfig
from jaxllm.config.align import DpoConfig
from jaxllm.console import log_info
from jaxllm.data.store.loss_mask import get_token_ids
from jaxllm.errors import UserError
from jaxllm.hub.load import open_model
from jaxllm.infer.device_model import DeviceModel
from jaxllm.infer.perplexity import encode_masked_examples, score_masked_examples
from jaxllm.runs import migration
from jaxllm.runs.checkpoint import Checkpoint
from jaxllm.tasks import get_objective, get_objectives
from jaxllm.tasks.dpo import Dpo
from jaxllm.tasks.reward import BradleyTerry
from jaxllm.tasks.shared.pairwise import PairwiseObjective
from jaxllm.text.dataset_type import detect_dataset_type


def evaluate_preferences(
    model: DeviceModel, data: str, data_config: DataConfig, reference: str | None = None
) -> dict[str, float] | None:
    """Implements `jaxllm eval --data` for preference data.

    Args:
        model: The model. If no preference objective trained it, a default loss applies.
        data: The path of the data.
        data_config: How to read it.
        reference: The reference model; by default, the `init` of the model's run.

    Returns:
        The mean loss and metrics, or None if `data` holds no preferences.
    """
    checkpoint = model.origin if isinstance(model.origin, Checkpoint) else None
    dataset_type = detect_dataset_type(data, data_config)
    run_objective = _get_run_objective(checkpoint, dataset_type) if checkpoint else None
    if dataset_type not in (run_objective or PairwiseObjective).dataset_types:
        if reference:
            raise UserError(
                f"--reference is for preferences, and {data} holds {dataset_type}. Leave it out."
            )
        return None

    run_config = None
    if checkpoint and run_objective:
        run_config = checkpoint.config
        reference = reference or migration.get_init_source(checkpoint.progress, run_config)
    objective = run_objective or _choose_default_objective(model, has_reference=bool(reference))
    encoder = objective.dataset_format.build_encoder(model.tokenizer, Config(data=data_config))
    examples = encode_masked_examples(model, encoder, data, data_config, side_count=2)

    def score_reference() -> NDArray:
        reference_model = _load_reference(model, reference or "", examples[0], run_config)
        return score_masked_examples(reference_model, examples).reshape(-1, 2)

    return objective.evaluate_examples(model, examples, score_reference)


def _get_run_objective(checkpoint: Checkpoint, dataset_type: str) -> PairwiseObjective | None:
    """Returns the checkpoint's objective, if that implements `evaluate_examples`."""
    if dataset_type != "pairs" and checkpoint.config.objective not in get_objectives():
        return None  # perplexity on text or chats does not need a custom objective
    objective = get_objective(checkpoint.config)
    return objective if isinstance(objective, PairwiseObjective) else None


def _choose_default_objective(model: DeviceModel, has_reference: bool) -> PairwiseObjective:
    label_count = len(model.config.labels or ())
    if label_count > 1:
        raise UserError(
            "This model is a classifier with several labels, and ranks no pairs. "
            "Use `jaxllm predict`."
        )
    if label_count == 1:
        return BradleyTerry()
    if has_reference:
        return Dpo(DpoConfig())
    log_info(
        "Without --reference, the reply with the higher mean log-probability wins, "
        "and the loss is SimPO's."
    )
    return Dpo(DpoConfig(loss="simpo"))


def _load_reference(
    model: DeviceModel, source: str, example: NDArray, run_config: Config | None
) -> DeviceModel:
    """Loads the reference model with the sharding and the precision of `model`.

    Args:
        model: The model that is evaluated.
        source: The reference's path or hub name.
        example: Token ids on which the two tokenizers are compared.
        run_config: The config of the preference run that trained `model`, if any.
    """
    try:
        saved = open_model(source)
    except UserError as error:
        raise UserError(
            f"The loss compares with the reference {source}. Name it with --reference. {error}"
        ) from None
    text = model.tokenizer.decode(get_token_ids(example).tolist())
    if saved.config.labels or saved.tokenizer.encode(text) != model.tokenizer.encode(text):
        raise UserError(f"The reference {source} must be a language model with the same tokenizer.")

    # As in training, tokens that the chat template added start as the mean embedding.
    vocab_size = max(saved.config.vocab_size or 0, model.config.vocab_size or 0)
    reference_config = saved.config.model_copy(update={"vocab_size": vocab_size})
    spec = dataclasses.replace(model.spec, config=reference_config)
    has_same_family = reference_config.family == model.config.family
    if run_config and has_same_family and spec.count_params() == model.spec.count_params():
        # The run's reference was its initial weights, with its own quantization and RoPE.
        lora = run_config.lora if run_config.lora.quantize else model.spec.lora
        spec = dataclasses.replace(model.spec, lora=lora)
    params = spec.cast_for_compute(saved.load_weights(spec, model.mesh))
    return dataclasses.replace(model, spec=spec, params=params)
