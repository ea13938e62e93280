"""OLMo 2: a Llama that normalises each sublayer's output instead of its input, and its queries and keys as a whole."""

from megatrain.config.model import ModelSettings
from megatrain.convert.families.llama import LlamaLike, Modules


class Olmo2(LlamaLike):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    kind = "olmo2"

    def block_modules(self, settings: ModelSettings) -> Modules:
        return super().block_modules(settings) | {
            "attention_output_norm": {"post_attention_layernorm": None},
            "feed_forward_output_norm": {"post_feedforward_layernorm": None},
        }
