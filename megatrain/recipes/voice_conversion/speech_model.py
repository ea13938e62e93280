"""A loss on the features of a pretrained speech model, which keeps what is said."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.errors import InputError, import_hf

_RATE = 16_000
_LEAST_SAMPLES = 400  # one frame of wav2vec 2.0


class SpeechFeatures:
    """It is no part of the trained model, so it stays in fp32 and out of the checkpoints."""

    def __init__(self, name: str, rate: int) -> None:
        transformers, self._rate = import_hf("transformers"), rate
        try:
            self._model: Any = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"--speech-model {name} does not load ({str(error).splitlines()[0]}); check it") from None
        if self._model.main_input_name != "input_values":
            raise InputError(f"--speech-model {name} takes no waveform; use one such as facebook/wav2vec2-base-960h")
        self._model.float().eval().requires_grad_(False)

    def loss(self, ours: Tensor, theirs: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self._features(theirs)
        return F.l1_loss(self._features(ours), wanted)

    def _features(self, waveforms: Tensor) -> Tensor:
        length = max(2, waveforms.shape[1] * _RATE // self._rate)
        resampled = F.pad(
            torch.fft.irfft(torch.fft.rfft(waveforms.float()), length), (0, max(0, _LEAST_SAMPLES - length))
        )
        return self._model.to(waveforms.device)(F.layer_norm(resampled, resampled.shape[1:])).last_hidden_state.float()
