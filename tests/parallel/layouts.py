import pytest

TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
SEQUENCE, EXPERT = {"sequence_parallel_size": 2}, {"expert_parallel_size": 2}
KINDS = [pytest.param(kind, id=next(iter(kind)).partition("_")[0]) for kind in (TENSOR, PIPELINE, SEQUENCE)]

# No size divides evenly, apart from the experts. The vocabulary is odd too.
GPT = {"num_layers": 3, "eod_mask_loss": True, "vocab_size": 23}
LLAMA = GPT | {"model": "llama", "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
MIXTURE = GPT | {"num_experts": 4, "topk": 2, "moe_loss_coeff": 0}


def numbers(curve):
    return curve.losses + curve.norms + curve.validations
