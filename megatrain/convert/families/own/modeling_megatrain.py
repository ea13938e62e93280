"""A model that megatrain trained, for `transformers`. Load it with `trust_remote_code=True`.

The files beside this one are the code that trained it, and `config.settings` holds its flags. A GLM takes `spans` too:
0 in its text, which all tokens see, and counting from 1 in each piece that fills a blank.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutput

from megatrain.config.model import ModelSettings
from megatrain.models.backbone import Backbone, Substitutes

SUBSTITUTES = Substitutes()


class MegatrainConfig(PreTrainedConfig):
    model_type = "megatrain"


@dataclass
class LayerCache:
    """One layer of a cache of `transformers`, as a block uses it."""

    cache: Any
    layer: int

    @property
    def length(self) -> int:
        return int(self.cache.get_seq_length(self.layer))

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.update(keys, values, self.layer)

    def after_latest(self, inputs: Tensor, count: int) -> Tensor:
        joined = self.cache.update_conv_state(inputs.movedim(1, -1), self.layer, conv_kernel_size=count + 1)
        return F.pad(joined, (count + inputs.shape[1] - joined.shape[-1], 0)).movedim(-1, 1)

    @property
    def state(self) -> Tensor | None:
        return self.cache.get_recurrent_state(self.layer)

    @state.setter
    def state(self, state: Tensor) -> None:
        self.cache.update_recurrent_state(state, self.layer)


class MegatrainBackbone(Backbone):
    """The backbone with the arguments of `transformers`. Padding is a document of its own, which no text sees."""

    def __init__(self, config: Any) -> None:
        super().__init__(ModelSettings(**config.settings), SUBSTITUTES)

    def forward(self, tokens: Tensor, is_text: Any, positions: Any, spans: Any, cache: Any = None) -> Tensor:
        if is_text is not None and positions is None:
            positions = (is_text.long().cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if cache is None and is_text is not None and SUBSTITUTES.crosses_documents:
            cache = DynamicCache()  # with which the padding is moved out of such a layer's sight
        caches: Any = None if cache is None else [LayerCache(cache, layer) for layer in range(len(self.blocks))]
        return self.norm(self.hidden(tokens, positions, is_text, caches, spans))


class MegatrainPreTrainedModel(PreTrainedModel):
    config_class = MegatrainConfig
    base_model_prefix = "model"
    _no_split_modules = ["Block"]  # noqa: RUF012
    _supports_sdpa = True

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding.tokens


class MegatrainForCausalLM(MegatrainPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embedding.tokens.weight"}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = MegatrainBackbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        spans: Tensor | None = None,
        use_cache: bool | None = None,
        **keywords: Any,
    ) -> Any:
        cache = DynamicCache(config=self.config) if use_cache and cache is None else cache
        logits = self.lm_head(self.model(input_ids, attention_mask, position_ids, spans, cache))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **keywords)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)


class MegatrainForSequenceClassification(MegatrainPreTrainedModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = MegatrainBackbone(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> Any:
        """Classify each text by its last token."""
        is_text = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        last = is_text.cumsum(1).argmax(1)
        logits = self.score(self.model(input_ids, is_text, None, None)[torch.arange(len(last)), last])
        return SequenceClassifierOutput(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)
