"""`megatrain synthesize`."""

import json
from pathlib import Path

import torch

from megatrain.config.options import Choices, build, refuse_any
from megatrain.config.tools import OutputSettings, WeightsSettings
from megatrain.data.samples import seed_generators
from megatrain.distributed.ranks import pick_device
from megatrain.errors import InputError
from megatrain.monitor.media import wav_bytes
from megatrain.recipes.audio.config import AudioRecipe, SynthesizeSettings
from megatrain.recipes.loading import load_recipe
from megatrain.recipes.registry import RECIPES
from megatrain.utils.files import check_output, write_output
from megatrain.utils.kernels import using_kernels

_AUDIO_RECIPES = {name: recipe for name, recipe in RECIPES.items() if isinstance(recipe, AudioRecipe)}
_FLAGS = {flag for recipe in _AUDIO_RECIPES.values() for flag in recipe.synthesize_flags}


def run(choices: Choices) -> None:
    settings = build(SynthesizeSettings, choices)
    device = pick_device()
    output = Path(settings.output).expanduser()
    if output.suffix.lower() != ".wav":
        raise InputError(f"--output {settings.output} must be a .wav file; name another")
    check_output(output, "--output", [settings.input] if settings.input else [])
    name, model = load_recipe(settings.load, "--load", _AUDIO_RECIPES, build(WeightsSettings, choices).ema)
    recipe = _AUDIO_RECIPES[name]
    refuse_any(choices, sorted(_FLAGS.difference(recipe.synthesize_flags)), f"has no effect on a {name}; remove it")
    seed_generators(settings.seed % 2**63, device)
    with using_kernels(), torch.no_grad():
        audio = recipe.code().synthesize(model.to(device), settings)
    write_output(output, wav_bytes(audio), "--output", build(OutputSettings, choices).overwrite)
    seconds = len(audio.waveform) / audio.sample_rate
    facts = {"output": settings.output, "recipe": name, "seconds": seconds, "sample_rate": audio.sample_rate}
    print(json.dumps(facts) if settings.json else f"wrote {settings.output}: {seconds:.2f} s at {audio.sample_rate} Hz")
