"""Whether spoken digits survive the VQ-VAE, and how well its prior predicts their codes.

python benchmarks/vqvae.py FSDD OUT [further flags of the recipes]
"""

import math

import torch
from spoken_digits import RATE, Digits, Judge, digits_of

from megatrain.recipes.prior.task import Sequences


def main() -> None:
    digits = Digits.from_flags(__doc__)
    vqvae, judge, test = digits.train("vqvae"), Judge(digits), digits.recordings("test")
    size, entropies = vqvae.settings.codebook_size, []
    for number, level in enumerate(vqvae.levels):
        codes = [level.encode(test[index][None]) for index in range(len(test))]
        accuracy = judge.accuracy([level.decode(each)[0] for each in codes], digits_of(test))
        counts = torch.cat(codes, dim=1)[0].bincount()
        entropies.append(torch.special.entr(counts / counts.sum()).sum().item() / math.log(2))
        print(
            f"level {number}, {RATE / level.hop * math.log2(size):,.0f} bit/s: {accuracy:.1%} recognised; "
            f"{int((counts > 0).sum())} of {size} codes in use, with a unigram entropy of {entropies[-1]:.2f} bits",
            flush=True,
        )

    prior = digits.train("prior", "--vqvae", str(digits.out / "vqvae"))
    sequences, bits = Sequences(test, prior.settings, vqvae, prior.layout, varied=False), []
    for example in (sequences[index] for index in range(len(test))):
        logits = prior.transformer(example["tokens"][None], example["hints"][None])[0][0]
        is_code = (example["codes"] >= 0) & (example["codes"] < size)
        bits.append(-logits[is_code].log_softmax(-1).gather(1, example["codes"][is_code, None]) / math.log(2))
    mean = torch.cat(bits).mean().item()
    print(f"level {prior.level}'s prior: {mean:.2f} bits per test code, {1 - mean / entropies[prior.level]:.1%} below")


if __name__ == "__main__":
    main()
