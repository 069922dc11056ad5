"""A model family: its layers and traits, and its names in Hugging Face and llama.cpp files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxllm.config import ModelConfig
from jaxllm.errors import UserError
from jaxllm.model.layer_patterns import LayerPattern, get_dense_layer
from jaxllm.model.layer_spec import LayerSpec
from jaxllm.model.traits import Traits

# The registered families by name. Only `families.register_family` adds to it.
REGISTRY: dict[str, "Family"] = {}

# The settings that a family accepts only if it names them in `config_keys` or `extra_settings`.
_OPTIONAL_SETTINGS = (
    "sliding_window",
    "layer_types",
    "rope_local_theta",
    "rope_share",
    "rope_query_growth",
    "query_scalar",
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_divisor",
    "attention_cap",
    "logit_cap",
    "num_experts",
    "experts_per_token",
    "normalize_experts",
    "shared_expert_size",
    "linear_key_heads",
    "linear_value_heads",
    "linear_key_size",
    "linear_value_size",
    "linear_taps",
)


@dataclass(frozen=True, kw_only=True)
class Family(Traits):
    """An architecture. Every field has a default, and the defaults compute a Llama."""

    # Returns the specification of the layer with a given index.
    get_layer: LayerPattern = get_dense_layer
    # Builds a module that maps the token ids, `[batch, seq]`, and their embeddings to an input for
    # each layer, `[layers, batch, seq, features]`.
    build_per_layer_inputs: Callable[[ModelConfig, Traits], Any] | None = None
    # Optional settings that the family accepts although `config_keys` has no key for them.
    extra_settings: tuple[str, ...] = ()

    # The shapes that transformers accepts.
    supports_grouped_heads: bool = True  # fewer key and value heads than query heads
    supports_head_dim: bool = True  # a head size other than `hidden_size / num_heads`
    supports_indivisible_hidden_size: bool = True  # one that is no multiple of `num_heads`

    # The class name in transformers. None means that transformers has no such architecture, so the
    # family has no Hugging Face export and needs none of the fields below.
    architecture: str | None = None
    # The Hugging Face name of each module. Modules with the same name are fused into one tensor.
    modules: Mapping[str, str] = field(default_factory=dict)
    # Whether files hold `[out, in]` matrices, as PyTorch's Linear does. Ours are `[in, out]`.
    transposed: bool = True
    # Whether experts are stored as `[in, out]` with alternating gate and up columns, or as MXFP4.
    interleaves_experts: bool = False
    # The components of tensor names that differ between published files and transformers' modules.
    published_names: Mapping[str, str] = field(default_factory=dict)
    # The key in config.json for each setting of `ModelConfig`.
    config_keys: Mapping[str, str] = field(default_factory=dict)
    # transformers' defaults for the settings that config.json omits, and for `rope_parameters`.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    default_rope: Mapping[str, Any] = field(default_factory=dict)
    # The RoPE types that it accepts and the type that each is read as. None accepts all.
    rope_types: Mapping[str, str] | None = None
    # Family-specific keys of config.json, with the values that the decoder implements.
    fixed_options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Returns the remaining entries of an exported config.json.
    get_extra_config: Callable[[ModelConfig], dict[str, Any]] = lambda config: {
        "hidden_act": "silu"
    }
    # The types of the multimodal models that can contain it as their text model.
    multimodal_parents: tuple[str, ...] = ()
    # Whether AutoModelForCausalLM loads only the text model from such a checkpoint.
    loads_without_parent: bool = False
    # A distinctive part of the pre-tokenizer pattern that transformers 5 uses regardless of files.
    forced_split: str | None = None
    # The modules in `auto_map` whose code transformers now includes.
    adopted_code: tuple[str, ...] = ()

    # The architecture's name in llama.cpp.
    gguf: str | None = None
    # Whether llama.cpp's RoPE pairs adjacent features instead of the two halves of a head.
    gguf_interleaves: bool = False
    # Returns the values that llama.cpp assumes for settings that a GGUF file cannot store.
    get_gguf_assumptions: Callable[[ModelConfig], dict[str, Any]] = lambda config: {}

    def get_layer_specs(self, config: ModelConfig) -> tuple[LayerSpec, ...]:
        """Returns the specification of each layer."""
        return tuple(self.get_layer(config, index) for index in range(config.num_layers))

    def supports_setting(self, setting: str) -> bool:
        return setting in self.config_keys or setting in self.extra_settings

    def validate_config(self, config: ModelConfig) -> None:
        """Checks that a model of this family can have the settings of `config`.

        Args:
            config: A config whose `family` names this family.

        Raises:
            UserError: For the first setting that the family does not support.
        """
        self._validate_optional_settings(config)
        self._validate_heads(config)
        self._validate_positions(config)
        _validate_kv_sources(config, self.get_layer_specs(config))

    def _validate_optional_settings(self, config: ModelConfig) -> None:
        for setting in _OPTIONAL_SETTINGS:
            is_set = getattr(config, setting) != ModelConfig.model_fields[setting].default
            if is_set and not self.supports_setting(setting):
                alternatives = [
                    name for name in sorted(REGISTRY) if REGISTRY[name].supports_setting(setting)
                ]
                raise UserError(
                    f"{config.family} has no model.{setting}. Unset it, or set model.family to one "
                    f"of: {', '.join(alternatives)}."
                )
        if self.supports_setting("num_experts") and not config.num_experts:
            raise UserError(
                f"{config.family} is a mixture of experts. Set model.num_experts, for example to 8."
            )
        unsupported_type = "sliding" if self.supports_setting("linear_taps") else "linear"
        if unsupported_type in (config.layer_types or ()):
            raise UserError(
                f"{config.family} has no {unsupported_type} layers. Change model.layer_types."
            )

    def _validate_heads(self, config: ModelConfig) -> None:
        if config.hidden_size % config.num_heads and not self.supports_indivisible_hidden_size:
            raise UserError(
                f"In {config.family}, model.hidden_size ({config.hidden_size}) must be a multiple "
                f"of model.num_heads ({config.num_heads})."
            )
        if config.kv_heads != config.num_heads and not self.supports_grouped_heads:
            raise UserError(
                f"{config.family} does not support grouped-query attention. "
                f"Unset model.num_kv_heads ({config.kv_heads})."
            )
        if config.head_size * config.num_heads != config.hidden_size and not self.supports_head_dim:
            raise UserError(
                f"In {config.family}, the head size is model.hidden_size / model.num_heads. "
                f"Unset model.head_dim ({config.head_size})."
            )

    def _validate_positions(self, config: ModelConfig) -> None:
        if self.rope_types and (config.rope_scaling or "default") not in self.rope_types.values():
            raise UserError(
                f"{config.family} has no model.rope_scaling={config.rope_scaling}. Unset it."
            )
        if self.learns_positions and config.rope_scaling:
            raise UserError(
                f"{config.family} has learned position embeddings. Unset model.rope_scaling."
            )
        if not self.learns_positions and config.rotary_dim % 2:
            raise UserError(
                f"RoPE needs an even head size, not {config.rotary_dim}. "
                "Change model.hidden_size, model.num_heads or model.head_dim."
            )


def _validate_kv_sources(config: ModelConfig, layers: tuple[LayerSpec, ...]) -> None:
    for index, layer in enumerate(layers):
        source_index = layer.kv_source
        if source_index is None:
            continue
        is_valid = (
            0 <= source_index < index
            and layers[source_index].kv_source is None
            and layers[source_index].mixer.stacking_key == layer.mixer.stacking_key
        )
        if not is_valid:
            raise UserError(
                f"In {config.family}, layer {index} has kv_source={source_index}, which must be an "
                "earlier layer that computes keys and values of the same sizes."
            )
