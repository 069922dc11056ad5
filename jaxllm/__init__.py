"""Train a language model from your own text, and load it in Hugging Face transformers."""

from importlib import import_module
from typing import Any

# Names are imported on first use, so that `import jaxllm` and `jaxllm --help` do not import JAX.
_MODULE_BY_NAME = {
    "Config": "jaxllm.config",
    "EarlyStopping": "jaxllm.train.callbacks",
    "Trainer": "jaxllm.trainer",
    "TrainingError": "jaxllm.errors",
    "UserError": "jaxllm.errors",
    "export": "jaxllm.hub.export",
    "load": "jaxllm.infer.model",
    "register_family": "jaxllm.model.families",
    "register_objective": "jaxllm.tasks",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
