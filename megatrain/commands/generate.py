"""`megatrain generate`."""

import json
from dataclasses import asdict

from megatrain.commands.load_model import open_for_command
from megatrain.config.options import Choices, build, refuse_any
from megatrain.config.tools import GenerateSettings
from megatrain.convert.loading import model_of
from megatrain.distributed.ranks import Ranks, pick_device
from megatrain.errors import InputError
from megatrain.models.generation import Sampler
from megatrain.tasks.writing import Prompt, Writer
from megatrain.utils.kernels import using_kernels


def run(choices: Choices) -> None:
    settings = build(GenerateSettings, choices)
    if not settings.chat:
        refuse_any(choices, ["system"], "is a message of a chat; add --chat")
    stored, tokenizer = open_for_command(settings.load, choices, Ranks())
    if stored.labels:
        raise InputError(f"{settings.load} holds a classifier, which writes no text; load a language model")
    model = model_of(stored).to(pick_device())
    if tokenizer is None:
        raise InputError(
            f"{settings.load} was trained on ids with no tokenizer; name the one that made them, with --tokenizer"
        )
    sampler = Sampler(settings.temperature, settings.top_k, settings.top_p)
    writer = Writer(model, tokenizer, sampler, settings.max_new_tokens, settings.special_tokens_as)
    with using_kernels():
        written = writer.write(_prompt(settings), settings.seed)
    if settings.json:
        print(json.dumps({"prompt": settings.prompt, **asdict(written), "checkpoint": stored.name}))
    else:
        print(written.text)


def _prompt(settings: GenerateSettings) -> Prompt:
    if not settings.chat:
        return settings.prompt
    system = [{"role": "system", "content": settings.system}] if settings.system else []
    return [*system, {"role": "user", "content": settings.prompt}]
