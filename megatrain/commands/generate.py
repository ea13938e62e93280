"""`megatrain generate`."""

import json
from itertools import islice, takewhile

import torch

from megatrain.commands.load_model import model_of, open_for_command
from megatrain.config.options import Choices, build
from megatrain.config.tools import GenerateSettings
from megatrain.errors import InputError
from megatrain.models.generation import Sampler, generate
from megatrain.models.transformer import Transformer


def run(choices: Choices) -> None:
    settings = build(GenerateSettings, choices)
    stored, tokenizer = open_for_command(settings.load, choices)
    model = model_of(stored).to("cuda" if torch.cuda.is_available() else "cpu")
    if not isinstance(model, Transformer):
        raise InputError(f"{settings.load} holds a classifier, which writes no text; load a language model")

    if tokenizer is None:
        raise InputError(
            f"{settings.load} was trained on ids with no tokenizer; name the one that made them, with --tokenizer"
        )
    try:
        prompt = tokenizer.encode(settings.prompt).tolist() or [tokenizer.eod or 0]
    except (UnicodeError, TypeError):
        raise InputError("--prompt is not UTF-8 text; check the terminal's encoding") from None
    if max(prompt) >= model.settings.vocab_size:
        raise InputError(f"the prompt has id {max(prompt)}, beyond the model's vocabulary; use the run's own tokenizer")

    sampler = Sampler(settings.temperature, settings.top_k, settings.top_p)
    endless = generate(model, prompt, sampler, settings.seed, tokenizer.vocab_size)
    new = list(takewhile(lambda id: id != tokenizer.eod, islice(endless, settings.max_new_tokens)))
    completion = tokenizer.decode_after(prompt, new)
    if settings.json:
        result = {"prompt": settings.prompt, "completion": completion, "text": settings.prompt + completion}
        print(json.dumps({**result, "tokens": len(new), "checkpoint": stored.name}))
    else:
        print(settings.prompt + completion)
