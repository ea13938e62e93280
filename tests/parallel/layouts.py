import pytest

from megatrain.distributed.ranks import Ranks
from megatrain.parallel.mesh import Mesh

TENSOR, PIPELINE = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
CONTEXT, EXPERT = {"context_parallel_size": 2}, {"expert_parallel_size": 2}
KINDS = [pytest.param(kind, id=next(iter(kind)).partition("_")[0]) for kind in (TENSOR, PIPELINE, CONTEXT)]

# No size divides evenly, apart from the experts. The vocabulary is odd too.
GPT = {"num_layers": 3, "eod_mask_loss": True, "vocab_size": 23}
LLAMA = GPT | {"model": "llama", "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
MIXTURE = GPT | {"num_experts": 4, "topk": 2, "moe_loss_coeff": 0}


def numbers(curve):
    return curve.losses + curve.norms + curve.validations


def imagined_mesh(settings, ranks, stage):
    """The mesh of a stage's first rank, with no process group."""
    data = ranks // settings.ranks_for_a_sample
    replicas = data * settings.context_parallel_size
    return Mesh(
        world=Ranks(size=ranks),
        data=Ranks(size=data),
        replicas=Ranks(size=replicas),
        tensor=Ranks(size=settings.tensor_model_parallel_size),
        pipeline=Ranks(stage, settings.pipeline_model_parallel_size),
        context=Ranks(size=settings.context_parallel_size),
        expert=Ranks(size=settings.expert_parallel_size),
        expert_replicas=Ranks(size=replicas // settings.expert_parallel_size),
        ends=Ranks(),
        layers_in_a_chunk=settings.num_layers_per_virtual_pipeline_stage,
        is_sequence_parallel=settings.divides_tokens,
    )
