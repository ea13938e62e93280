"""Models that `transformers` builds, which train as they are."""

from typing import Any

import torch
from torch import nn

from megatrain.errors import InputError, import_hf


def build_foreign(config: dict[str, Any], labels: list[str] | None) -> nn.Module:
    """With random weights. No code of the model's repository runs."""
    transformers = import_hf("transformers")
    settings = transformers.AutoConfig.for_model(**config)
    settings.use_cache = False
    if labels:
        settings.id2label, settings.label2id = dict(enumerate(labels)), {label: n for n, label in enumerate(labels)}
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    try:
        model = kind.from_config(settings, dtype=torch.float32, trust_remote_code=False)
    except ValueError:
        raise InputError(
            f"transformers has no classifier for {config['model_type']} models; classify with a --pattern instead"
        ) from None
    return model
