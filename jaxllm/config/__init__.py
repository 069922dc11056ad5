"""The typed settings of a run."""

from jaxllm.config.data import DataConfig, TokenizerConfig
from jaxllm.config.lora import LoraConfig
from jaxllm.config.model import ModelConfig
from jaxllm.config.root import Config
from jaxllm.config.run import CheckpointConfig, ClusterConfig, MeshConfig, TrackConfig
from jaxllm.config.train import OptimizerConfig, TrainConfig

__all__ = [
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "LoraConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "TokenizerConfig",
    "TrackConfig",
    "TrainConfig",
]
