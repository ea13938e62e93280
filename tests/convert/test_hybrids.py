"""Qwen3-Next and Qwen3.5, beyond what `test_families.py` holds every family to."""

import pytest
import torch
import torch.nn.functional as F

import megatrain
from megatrain.convert.families.contract import divided
from megatrain.convert.families.registry import parts_of, targets_for
from megatrain.models.transformer import Transformer
from tests.convert.families import HYBRIDS, VOCABULARY, config_of, random_model
from tests.convert.test_huggingface import exported

ROWS = torch.randint(VOCABULARY, (2, 301), generator=torch.Generator().manual_seed(0))  # over chunks and segments


def logits_and_gradients(model):
    """Return those of either kind of model. Those of the experts are stacked, as `transformers` holds them."""
    output = model(ROWS[:, :-1])
    logits = getattr(output, "logits", output)
    F.cross_entropy(logits.flatten(0, 1), ROWS[:, 1:].flatten()).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    if not isinstance(model, Transformer):
        return logits, gradients
    family, theirs = next(targets_for(model.settings)).family, {}
    for name, gradient in gradients.items():
        block, _, own = name.removeprefix("blocks.").partition(".feed_forward.experts.")
        if own:
            stack = f"model.layers.{block}.mlp.experts.{'gate_up' if '.up.' in own else 'down'}_proj"
            theirs[stack] = torch.cat([theirs[stack], gradient[None]]) if stack in theirs else gradient[None]
        else:
            theirs |= {part.name: rows for part, rows in divided(gradient, parts_of(family, name, model.settings))}
    return logits, theirs


@pytest.mark.parametrize("kind", HYBRIDS)
def test_logits_and_gradients_match_going_in_and_coming_out(kind, tmp_path):
    original = random_model(config_of(kind, max_position_embeddings=512))
    original.save_pretrained(tmp_path / "in")
    ours = logits_and_gradients(megatrain.load_model(tmp_path / "in"))
    again = exported(tmp_path / "in", tmp_path / "out")
    again.set_experts_implementation("eager")
    assert type(again) is type(original)
    for model in (original, again):
        logits, gradients = logits_and_gradients(model)
        torch.testing.assert_close(ours, (logits, gradients), atol=1e-4, rtol=0)
        errors = {name: (ours[1][name] - each).norm() / each.norm() for name, each in gradients.items()}
        assert max(errors.values()) < 1e-4, errors  # since a small tensor's whole gradient may be under 1e-4
