"""How near conversion brings five speakers to a sixth, whether the digits survive, and how it streams.

python benchmarks/voice_conversion.py FSDD OUT [further flags of the recipe]
"""

import time

import torch
from spoken_digits import RATE, Digits, Judge, digits_of

from megatrain.recipes.audio.spectra import Spectra, cepstral_distortion
from megatrain.recipes.voice_conversion.data import Pairs

TARGET = "jackson"


def main() -> None:
    digits = Digits.from_flags(__doc__)
    model, judge = digits.train("voice-conversion", "--target-speaker", TARGET), Judge(digits)
    pairs, generator, spectra = Pairs(str(digits.out / "test"), model.settings), model.generator, Spectra.every(8, RATE)
    sources, targets = ([pairs[index][side] for index in range(len(pairs))] for side in ("source", "target"))
    converted = [generator(each[None])[0] for each in sources]
    before, after = (
        torch.cat([cepstral_distortion(*map(spectra.log_mel, pair)) for pair in zip(side, targets, strict=True)]).mean()
        for side in (sources, converted)
    )
    print(f"{len(pairs)} test pairs: MCD falls from {before:.2f} to {after:.2f} dB, by {1 - after / before:.1%}")
    labels = [digits_of(pairs.recordings)[target] for _, target in pairs.numbers]
    unwarped = [generator(pairs.recordings[source or 0][None])[0] for source, _ in pairs.numbers]
    for kind, waveforms in [("warped", converted), ("unwarped", unwarped)]:
        print(f"{judge.accuracy(waveforms, labels):.1%} of the conversions of {kind} sources are recognised")

    torch.set_num_threads(1)
    speech = torch.cat(sources[:40])
    for hops in (1, 4):
        started = time.perf_counter()
        streamed = torch.cat(list(generator.stream(speech.split(hops * generator.hop))))
        factor = (time.perf_counter() - started) / (len(speech) / RATE)
        chunk, late = (1000 * count * generator.hop / RATE for count in (hops, hops + 1))
        print(
            f"in chunks of {chunk:g} ms: a latency of {late:g} ms before computing, a real-time factor of {factor:.3f} "
            f"on one thread, and within {(streamed - generator(speech[None])[0]).abs().max():.1e} of the whole clip's"
        )


if __name__ == "__main__":
    main()
