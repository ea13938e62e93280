"""`megatrain samples`."""

import json
import textwrap
from dataclasses import asdict

from megatrain.config.options import Choices, build
from megatrain.config.tools import SamplesSettings
from megatrain.errors import InputError
from megatrain.training.past_samples import PastRun, Sample
from megatrain.utils.wording import printable

_OPENING, _CLOSING = "[[", "]]"


def run(choices: Choices) -> None:
    settings = build(SamplesSettings, choices)
    past = PastRun(settings.run, settings.data_path)
    iteration = settings.iteration
    if iteration > (length := past.settings.training.train_iters):
        raise InputError(f"--iteration {iteration} is beyond the run's {length} iterations")
    samples = past.samples(iteration)
    left_out = past.was_left_out(iteration)
    if settings.json:
        print(json.dumps({"iteration": iteration, "left_out": left_out, "samples": list(map(asdict, samples))}))
        return
    print(f"iteration {iteration}: {len(samples)} samples" + (", which the run left out" if left_out else ""))
    if any(span.learnt for sample in samples for spans in sample.sequences for span in spans):
        print(f"the model learns the tokens between {_OPENING} and {_CLOSING}")
    for number, sample in enumerate(samples):
        print(f"\nsample {number}: {printable(_origin(sample))}")
        if sample.text is not None or sample.tokens:
            text = " ".join(map(str, sample.tokens or [])) if sample.text is None else sample.text
            print(textwrap.indent(printable(text, keeping="\n\t"), "    "))
        for spans in sample.sequences:
            text = "".join(f"{_OPENING}{span.text}{_CLOSING}" if span.learnt else span.text for span in spans)
            print("  as the model reads it:", textwrap.indent(printable(text, keeping="\n\t"), "    "), sep="\n")


def _origin(sample: Sample) -> str:
    if not sample.offsets:
        return sample.place or f"{sample.source}, example {sample.documents[0]}"
    parts = zip(sample.documents, sample.offsets, strict=True)
    return ", ".join([sample.source, *(f"document {document} (token {offset})" for document, offset in parts)])
