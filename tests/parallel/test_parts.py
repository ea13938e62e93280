"""The arithmetic of cuts, stages and layouts, and a mixture against its definition."""

import itertools
import re

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.writer import Snapshot, write_checkpoint
from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.models.compile import tune
from megatrain.models.transformer import Transformer
from megatrain.parallel.cuts import ColumnCut, RowCut
from megatrain.parallel.mesh import spans
from megatrain.parallel.pipeline import layers_by_stage
from megatrain.parallel.placement import place
from megatrain.training.warm_start import add_lora
from tests.helpers import ROOT, command, settings_of
from tests.parallel.layouts import CONTEXT, EXPERT, MIXTURE, PIPELINE, TENSOR, imagined_mesh

WHOLE = torch.arange(70.0).view(10, 7)
RUN = {"settings": {"global_batch_size": 1}, "built_in_model": False, "data": []}


def cuts(by_rows, ranks):
    """Each with the part that it stands for."""
    for own in spans(5 if by_rows else 7, ranks):
        again = range(own.start + 5, own.stop + 5)
        yield (
            (RowCut((10, 7), [own, again]), WHOLE[[*own, *again]])
            if by_rows
            else (ColumnCut((10, 7), own), WHOLE[:, own])
        )


@given(st.booleans(), st.integers(1, 5), st.integers(1, 3), st.booleans(), st.integers(1, 5), st.data())
def test_what_any_cuts_have_saved_any_others_can_read(
    tmp_path_factory, by_rows, ranks, replicas, then_by_rows, then, data
):
    pieces = [
        piece
        for cut, part in cuts(by_rows, ranks)
        for shard in spans(part.numel(), replicas)
        for piece in cut.pieces("w", shard.start, part.flatten()[shard.start : shard.stop].clone())
    ]
    folder = tmp_path_factory.mktemp("cuts") / "step"
    write_checkpoint(
        folder, Snapshot(RUN, {"data": {}}, None, [[piece] for piece in pieces[:1]] + [pieces[1:]], {}, {}), Ranks()
    )
    for cut, part in cuts(then_by_rows, then):
        start = data.draw(st.integers(0, part.numel() - 1))
        stop = data.draw(st.integers(start + 1, part.numel()))
        assert cut.shape == part.shape
        assert torch.equal(cut.read(Checkpoint(folder, Ranks()), "w", start, stop), part.flatten()[start:stop])


@given(st.integers(1, 9), st.integers(1, 5), st.sampled_from([1, 1000, 3000, 8000, 10**5]))
def test_stages_take_every_layer_in_order_and_no_division_is_more_even(layers, stages, vocabulary):
    assume(stages <= layers)
    model = settings_of(num_layers=layers, vocab_size=vocabulary).model
    found = layers_by_stage(model, stages, has_head=True)
    assert [layer for own in found for layer in own] == list(range(layers))
    assert all(found)

    def busiest(counts):
        block = 12 * 128 * 128 + 2 * 128 * 128
        return max(*(block * count for count in counts), block * counts[-1] + 128 * vocabulary)

    others = (each for each in itertools.product(range(1, layers + 1), repeat=stages) if sum(each) == layers)
    assert busiest([len(own) for own in found]) == min(map(busiest, others))


sizes = st.sampled_from([1, 1, 2, 3, 4])


@given(sizes, sizes, sizes, sizes, st.integers(0, 3), st.sampled_from([1, 2, 4, 6, 8]), st.sampled_from([1, 4]))
def test_the_layout_that_a_refusal_offers_works(tensor, pipeline, sequence, expert, stage, ranks, experts):
    names = [*TENSOR, *PIPELINE, *CONTEXT, *EXPERT, "zero_stage"]
    asked = dict(
        zip(names, [tensor, pipeline, sequence, expert, stage], strict=True), num_experts=experts, num_layers=3
    )
    try:
        settings_of(ranks, **asked)
    except InputError as error:
        changes = re.findall(r"--([\w-]+) (\d+)", str(error).partition("the nearest layout that works has")[2])
        assert changes
        settings_of(ranks, **asked | {name.replace("-", "_"): int(value) for name, value in changes})


@pytest.mark.parametrize(
    ("ranks", "keywords", "message"),
    [
        (2, PIPELINE | {"zero_stage": 3}, "does not combine with ZeRO stage 3; .* has --zero-stage 1$"),
        (2, PIPELINE | {"deepspeed": {"zero_optimization": {"stage": 2}}}, "has --deepspeed_config ds_configs/zero1"),
        (1, TENSOR, "needs a multiple of 2 ranks, and there is 1; .* or start 2 ranks"),
        (6, TENSOR | CONTEXT, "needs a multiple of 4 ranks, and there are 6"),
        (2, EXPERT | {"num_experts": 3}, "does not divide --num-experts 3"),
        (1, {"num_layers_per_virtual_pipeline_stage": 1}, "needs a pipeline"),
        (2, PIPELINE | {"num_layers": 8, "num_layers_per_virtual_pipeline_stage": 3}, "not divide .* use 1 or 2"),
        (4, TENSOR | {"global_batch_size": 3}, "not a multiple of 2 data-parallel ranks"),
        (1, {"topk": 2}, "needs experts"),
    ],
)
def test_refusals_name_the_cause(ranks, keywords, message):
    with pytest.raises(InputError, match=message):
        settings_of(ranks, **keywords)


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_recipe_is_the_fastest_layout_that_fits_its_cards(recipe):
    ranks = re.search(r"Planned for (\d+) cards", recipe.read_text())[1]
    plan = command("plan", config=recipe, ranks=ranks, gpu="h100")
    assert plan["fits"] and plan["suggestion"]["is_current"]
    assert plan["mfu"] > 0.4 or "70b" not in recipe.name


def test_the_plan_falls_with_each_split():
    def peak(**split):
        return command("plan", preset="gpt-1.3b", device="cuda", ranks=2, micro_batch_size=4, **split)[
            "peak_memory_bytes"
        ]

    assert max(peak(**TENSOR), peak(**PIPELINE), peak(**CONTEXT)) < 0.9 * peak()


@pytest.mark.parametrize("stage", [0, 1])
def test_a_split_adapted_and_recomputed_model_keeps_its_names_and_has_no_patched_method(stage):
    split = TENSOR | PIPELINE | CONTEXT | EXPERT
    settings = settings_of(hidden_size=16, num_attention_heads=4, lora_rank=2, **MIXTURE)
    with torch.device("meta"):
        whole = Transformer(settings.model)
        add_lora(whole, settings.freezing)
    names = set(whole.state_dict())
    part, _ = place(whole, imagined_mesh(ParallelSettings(**split), 16, stage))
    tune(part, compile=False, recomputation="full")
    assert set() < set(part.state_dict()) < names
    for module in part.modules():
        assert not [name for name in vars(module) if callable(getattr(type(module), name, None))]
