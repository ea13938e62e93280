"""The forward pass on fake CUDA tensors, which have a shape, a type and a device, and no values.

It takes the branches that a GPU takes, with no card. Reading a value fails, and so does mixing devices.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from megatrain.models.attention import KeyValueCache
from megatrain.models.transformer import Transformer
from tests.helpers import settings_of

pytestmark = pytest.mark.gpu

MODELS = {"gpt": {}, "llama": {"model": "llama", "num_key_value_heads": 2}}
MASKS = {"causal": {}, "documents": {}, "window": {"window_size": 16}, "glm": {"block_lm": True}}


class Calls(TorchFunctionMode):
    """Keeps the arguments of each torch function's last call."""

    def __init__(self):
        super().__init__()
        self.last = {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.last[function] = arguments
        return function(*arguments, **keywords or {})


def model_on_cuda(dtype, **flags):
    torch.set_default_dtype(dtype)  # a fake parameter can't be converted afterwards
    try:
        with torch.device("cuda"):
            return Transformer(settings_of(num_layers=1, vocab_size=1001, **flags).model)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("family", MODELS)
def test_a_training_pass_stays_on_the_device_and_suits_its_kernels(family, mask, dtype):
    with FakeTensorMode():
        model = model_on_cuda(dtype, **MODELS[family], **MASKS[mask])
        tokens = torch.zeros(2, 128, dtype=torch.long, device="cuda")
        with Calls() as calls:
            loss = model(tokens, tokens, documents=tokens if mask == "documents" else None)
    assert (loss.device.type, loss.dtype, loss.shape, loss.requires_grad) == ("cuda", torch.float32, (), True)
    _, keys, _ = calls.last[torch.nn.functional.scaled_dot_product_attention]
    takes_groups = mask == "causal" and dtype != torch.float32  # as only the flash kernel does
    assert keys.shape[1] == (2 if family == "llama" and takes_groups else 4)
    assert calls.last[torch.Tensor.addmm_][0].shape[0] == 1024  # the vocabulary, padded


@pytest.mark.parametrize("family", MODELS)
def test_validation_and_generation_stay_on_the_device(family):
    with FakeTensorMode(), torch.no_grad():
        model = model_on_cuda(torch.bfloat16, seq_length=4096, **MODELS[family]).eval()
        tokens = torch.zeros(2, 4096, dtype=torch.long, device="cuda")
        assert model(tokens, tokens, documents=tokens).is_cuda
        caches = [KeyValueCache()]
        logits = [model(tokens[:, :length], caches=caches) for length in (5, 1)]
    assert [(each.device.type, *each.shape) for each in logits] == [("cuda", 2, 1, 1001)] * 2
