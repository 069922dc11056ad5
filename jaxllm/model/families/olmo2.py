"""OLMo 2: norms after each branch instead of before it, and QK-norm over all heads."""

from jaxllm.model.families.llama import CONFIG_KEYS, MODULES, OUTPUT_NORM_MODULES
from jaxllm.model.family import Family

FAMILY = Family(
    norms_input=False,
    norms_output=True,
    qk_norm="all heads",
    architecture="Olmo2ForCausalLM",
    modules=MODULES | OUTPUT_NORM_MODULES,
    config_keys=CONFIG_KEYS,
    defaults={"context_length": 2048},
    gguf="OLMO2",
)
