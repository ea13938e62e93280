"""Writes a sample of text, an image or audio to a file and to TensorBoard."""

import io
import math
import re
import textwrap
import wave
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.contracts import Audio, Image
from megatrain.errors import InputError

Sample = str | Image | Audio


def check_sample(name: str, sample: Any) -> None:
    if isinstance(sample, Image):
        shape = list(sample.pixels.shape)
        if not all(shape) or not (len(shape) == 2 or (len(shape) in (3, 4) and shape[-3] in (1, 3))):
            raise InputError(f"the image {name} has shape {shape}; give [count,] [1 or 3 channels,] height and width")
    elif isinstance(sample, Audio):
        if sample.waveform.dim() not in (1, 2) or sample.waveform.shape[:-1].numel() > 8 or sample.sample_rate < 1:
            raise InputError(f"the audio {name} has shape {list(sample.waveform.shape)}; give [channels and] samples")
    elif not isinstance(sample, str):
        raise InputError(f"the sample {name} is a {type(sample).__name__}; give text, megatrain.Image or Audio")


def write_sample(folder: Path, name: str, iteration: int, sample: Sample) -> None:
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w-]+", "_", name)[:50] + f"-{iteration:07d}"
    if isinstance(sample, Image):
        PIL.Image.fromarray(_picture(sample).permute(1, 2, 0).squeeze(2).numpy()).save(folder / f"{stem}.png")
    elif isinstance(sample, Audio):
        (folder / f"{stem}.wav").write_bytes(wav_bytes(sample))
    else:
        (folder / f"{stem}.txt").write_text(sample + "\n", encoding="utf-8", errors="backslashreplace")


def wav_bytes(audio: Audio) -> bytes:
    """Encode audio as a 16-bit WAV file."""
    with wave.open(content := io.BytesIO(), "wb") as output:
        output.setparams((len(channels := _channels(audio)), 2, int(audio.sample_rate), 0, "NONE", ""))
        output.writeframes((channels.T * 32767).round().short().contiguous().numpy().tobytes())
    return content.getvalue()


def heat_map(values: Tensor) -> Image:
    """Draw a matrix as a heat map, with its first row at the bottom, enlarged if it is small."""
    from matplotlib import colormaps

    values = values.detach().cpu().float().nan_to_num().flip(0)
    colours = colormaps["viridis"](((values - values.min()) / (values.max() - values.min() + 1e-9)).numpy())
    size = (max(192, len(values)), max(384, values.shape[1]))
    return Image(F.interpolate(torch.from_numpy(colours[..., :3]).permute(2, 0, 1)[None], size)[0])


def show_sample(summaries: Any, name: str, iteration: int, sample: Sample) -> None:
    tag = f"samples/{name}"
    if isinstance(sample, Image):
        summaries.add_image(tag, _picture(sample), iteration)
    elif isinstance(sample, Audio):
        summaries.add_audio(tag, _channels(sample).mean(0), iteration, sample_rate=int(sample.sample_rate))
    else:  # indented, since TensorBoard would read it as Markdown
        summaries.add_text(tag, textwrap.indent(sample.encode(errors="replace").decode(), " " * 4), iteration)


def _picture(image: Image) -> Tensor:
    """Return an image as uint8 (channels, height, width). A batch is tiled into a square grid."""
    pixels = image.pixels.detach().cpu().float().nan_to_num().clamp(0, 1)
    pixels = pixels[None] if pixels.dim() == 2 else pixels
    if pixels.dim() == 4:
        columns = math.ceil(math.sqrt(len(pixels)))
        cells = F.pad(pixels, (1, 1, 1, 1, 0, 0, 0, -len(pixels) % columns), value=0.5).unflatten(0, (-1, columns))
        pixels = cells.permute(2, 0, 3, 1, 4).flatten(3, 4).flatten(1, 2)
    return (255 * pixels).round().to(torch.uint8)


def _channels(audio: Audio) -> Tensor:
    return torch.atleast_2d(audio.waveform.detach().cpu().float().nan_to_num().clamp(-1, 1))
