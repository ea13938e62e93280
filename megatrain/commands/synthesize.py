"""`megatrain synthesize`."""

import json
from pathlib import Path

import torch

from megatrain.config.audio import SynthesizeSettings
from megatrain.config.combinations import refuse_any
from megatrain.config.options import Choices, build
from megatrain.config.tools import OutputSettings, WeightsSettings
from megatrain.data.samples import seed_generators
from megatrain.distributed import pick_device
from megatrain.errors import InputError
from megatrain.files import check_output, write_output
from megatrain.metrics.media import wav_bytes
from megatrain.tasks.recipe_parts import load_recipe, module_of

_FLAGS = {
    "vqvae": {"input", "level"},
    "prior": {"input", "text", "label", "above", "seconds", "temperature"},
    "tacotron": {"text", "label", "seconds"},
    "voice-conversion": {"input", "chunk_ms"},
}


def run(choices: Choices) -> None:
    settings, device = build(SynthesizeSettings, choices), pick_device()
    output = Path(settings.output).expanduser()
    if output.suffix.lower() != ".wav":
        raise InputError(f"--output {settings.output} must be a .wav file; name another")
    check_output(output, "--output", [settings.input] if settings.input else [])
    name, model = load_recipe(settings.load, "--load", _FLAGS, build(WeightsSettings, choices).ema)
    refuse_any(choices, sorted(set().union(*_FLAGS.values()) - _FLAGS[name]), f"has no effect on a {name}; remove it")
    seed_generators(settings.seed % 2**63, device)
    with torch.no_grad():
        audio = module_of(name).synthesize(model.to(device), settings)
    write_output(output, wav_bytes(audio), "--output", build(OutputSettings, choices).overwrite)
    seconds = len(audio.waveform) / audio.sample_rate
    facts = {"output": settings.output, "recipe": name, "seconds": seconds, "sample_rate": audio.sample_rate}
    print(json.dumps(facts) if settings.json else f"wrote {settings.output}: {seconds:.2f} s at {audio.sample_rate} Hz")
