"""Settles and checks all that can be known before DeepSpeed starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from megatrain.assembly.data import RunData, open_data
from megatrain.assembly.origin import Origin, find_origin
from megatrain.assembly.own_parts import OwnParts
from megatrain.assembly.speed import settle_speed
from megatrain.config.deepspeed_json import DeepSpeedJson
from megatrain.config.resolve import Request, resolve
from megatrain.config.settings import CheckpointSettings, Settings
from megatrain.data.tokenizer import stored_tokenizer
from megatrain.distributed import Ranks
from megatrain.errors import InputError
from megatrain.models.transformer import flops_per_token


@dataclass(frozen=True)
class Plan:
    settings: Settings
    deepspeed: DeepSpeedJson
    own: OwnParts
    origin: Origin
    data: RunData
    flops_per_token: int | None  # known for the built-in model on token data


def make_plan(request: Request, own: OwnParts, ranks: Ranks, say: Callable[[str], None]) -> Plan:
    checkpoints = request.section(CheckpointSettings)
    origin = find_origin(checkpoints, ranks)
    with ranks.together():
        own = own.completed(request)
        settings = resolve(
            request,
            ranks.size,
            resumed=origin.stored if origin.resumes else None,
            base=origin.stored if checkpoints.load_pretrained else None,
        )
        tokenizer = stored_tokenizer(origin.checkpoint.folder) if origin.checkpoint else None
        data = open_data(settings, own.datasets, tokenizer, say)
        if data.vocab_size:
            settings = replace(settings, model=replace(settings.model, vocab_size=data.vocab_size))
        elif own.model is None:
            raise InputError("the built-in model needs a vocabulary; pass vocab_size, or a model of your own")
        origin.check_data(data.fingerprints, settings.flat())
        if own.model is None:
            origin.check_model(settings.model)
    if len(set(ranks.gather(tuple(source["fingerprint"] for source in data.fingerprints)))) > 1:
        raise InputError("the ranks see different data under the same name; give every host the same files")

    flops = None
    if own.model is None and data.tokens_per_sample:
        flops = flops_per_token(settings.model, data.tokens_per_sample)
    tokens = settings.training.train_iters * settings.training.global_batch_size * data.tokens_per_sample
    bf16_allowed = "bf16" not in request.deepspeed.disabled_precisions
    engine = settle_speed(settings.engine, (flops or 0) * tokens, bf16_allowed, ranks, say)
    return Plan(replace(settings, engine=engine), request.deepspeed, own, origin, data, flops)
