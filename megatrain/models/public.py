"""What a layer of the user's may import from `megatrain`. In an export, this file stands for that package."""

from megatrain.config.model import ModelSettings
from megatrain.models.attention import Attention, AttentionContext
from megatrain.models.layers import FeedForward, Linear

__all__ = ["Attention", "AttentionContext", "FeedForward", "Linear", "ModelSettings"]
