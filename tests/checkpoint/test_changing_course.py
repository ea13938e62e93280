"""What a resume may change, and `megatrain samples`."""

from fractions import Fraction
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.data.schedule import Blend, DataSchedule, Position
from tests.helpers import command, finetune, records, train, write_documents

WEIGHTS = st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(any)


@given(st.lists(st.tuples(WEIGHTS, st.integers(1, 7), st.integers(0, 6)), min_size=1, max_size=5))
def test_through_any_changes_no_sample_is_repeated_or_lost_and_the_past_can_be_retraced(changes):
    position, data_schedule, drawn = Position(0, [0, 0, 0]), None, []
    for weights, size, iterations in changes:
        wanted = DataSchedule.straight(Blend([None] * 3, weights), size)
        data_schedule, before = (
            wanted.following(data_schedule.segments, position) if data_schedule else wanted,
            position.cursors,
        )
        steps = list(islice(data_schedule.walk(position), iterations))
        drawn, position = drawn + [draws for draws, _ in steps], steps[-1][1] if steps else position
        for weight, first, last in zip(weights, before, position.cursors, strict=True):
            assert abs(last - first - size * iterations * weight / sum(weights)) <= (3 if weight else 0)
    for source, cursor in enumerate(position.cursors):
        assert [place for draws in drawn for each, place in draws if each == source] == list(range(cursor))
    assert [draws for draws, _ in islice(data_schedule.walk(Position(0, [])), len(drawn))] == drawn


@pytest.fixture
def other(tmp_path):
    return write_documents(tmp_path / "other.jsonl", [f"the cat sat{' on' * number}" for number in range(30)])


def test_samples_prints_what_each_iteration_trained_on_through_every_change(corpus, other, tmp_path, capsys):
    seen, run = {}, tmp_path / "run"

    def go_on(first, last, data, size):
        batches = []

        def collate(samples):
            batches.append([[*sample["tokens"], sample["labels"][-1]] for sample in samples])
            return default_collate(samples)

        sizes = {"global_batch_size": size, "micro_batch_size": size, "train_iters": last}
        train(data, save=run, collate_fn=collate, eval_iters=0, keep_last=1, **sizes)
        seen.update(zip(range(first, last + 1), batches, strict=False))

    go_on(1, 2, corpus, 4)
    go_on(3, 5, [1, corpus, 2, other], 4)
    go_on(6, 7, [1, corpus, 2, other], 5)
    go_on(8, 9, [0, corpus, 1, other], 5)
    assert f"changed: --data-path 1 {corpus} 2 {other} -> 0 {corpus} 1 {other}" in capsys.readouterr().out
    assert records(run, "resume")[1]["changed"]["global_batch_size"] == [4, 5]
    assert len({tuple(sample) for batch in seen.values() for sample in batch if len(batch) == 4}) > 15
    for iteration, batch in seen.items():
        assert [sample["tokens"] for sample in command("samples", run, iteration=iteration)["samples"]] == batch

    for sample in command("samples", run, iteration=9)["samples"]:
        assert sample["source"] == str(other)
        documents = [f"the cat sat{' on' * number}" for number in sample["documents"]]
        assert sample["text"].replace("\n", "") in "".join(documents)
    assert main(["samples", str(run), "--iteration", "1"]) == 0
    assert f"sample 3: {corpus}, document" in capsys.readouterr().out
    assert main(["samples", str(run), "--iteration", "10"]) == 2
    write_documents(tmp_path / "third.jsonl", ["a cat"] * 60)
    assert main(["samples", str(run), "--iteration", "1", "--data-path", str(tmp_path / "third.jsonl")]) == 2
    assert "not the data that the run was trained on" in capsys.readouterr().err


def test_the_same_blend_in_other_words_is_no_change(corpus, other, tmp_path):
    whole = train([3, corpus, 1, other])
    train([3, corpus, 1, other], save=tmp_path / "run", exit_interval=3)
    assert train([0.25, other, 0.75, corpus], save=tmp_path / "run").steps == whole.steps[3:]


def test_a_longer_run_and_a_new_schedule_are_followed_and_logged(corpus, tmp_path, capsys):
    train(corpus, save=tmp_path)
    new = {"train_iters": 14, "lr": 0.002, "lr_decay_style": "linear"}
    rates = [step.lr for step in train(corpus, save=tmp_path, **new).steps]
    assert "changed: --lr-decay-style cosine -> linear" in capsys.readouterr().out
    assert rates == [step.lr for step in train(corpus, **new).steps[10:]]


def test_samples_names_the_rows_of_a_table(base, files, tmp_path):
    finetune(load_pretrained=base, task="classify", save=tmp_path, **files)
    rows = [row for number in range(1, 9) for row in command("samples", tmp_path, iteration=number)["samples"]]
    assert sorted(row["place"] for row in rows) == sorted(f"{files['train_data']}, line {n}" for n in range(2, 63))


def test_samples_keeps_control_characters_from_the_terminal(tmp_path, capsys):
    train(write_documents(tmp_path / "a.jsonl", ["a\x1b[2Jb"] * 60), save=tmp_path / "run", train_iters=1)
    capsys.readouterr()
    assert main(["samples", str(tmp_path / "run"), "--iteration", "1"]) == 0
    assert r"a\x1b[2Jb" in capsys.readouterr().out


def test_samples_says_where_in_a_long_document_the_text_lies(tmp_path):
    (file := tmp_path / "a.txt").write_text(text := " ".join(map(str, range(300))))
    train(file, save=tmp_path / "run", train_iters=1)
    for sample in command("samples", tmp_path / "run", iteration=1)["samples"]:
        assert text[sample["offsets"][0] :].startswith(sample["text"])


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 5), st.integers(1, 90))
def test_a_ramp_has_megatrons_sizes_and_draws_the_same_samples(start, increment, rises, samples):
    final = start + increment * rises
    data_schedule = DataSchedule.straight(Blend([None], [1]), final, ramp=[start, increment, samples])
    drawn = []
    for draws, _ in islice(data_schedule.walk(Position(0, [0])), 30):
        stretches = int(Fraction(len(drawn) * rises, samples))
        assert len(draws) == min(final, start + increment * stretches)
        drawn += draws
    assert drawn == [(0, place) for place in range(data_schedule.segments[0].samples_in(30))]


def test_the_log_and_samples_follow_a_ramp(corpus, tmp_path):
    train(corpus, save=tmp_path, rampup_batch_size=[2, 3, 10], train_iters=6)
    assert [record["global_batch_size"] for record in records(tmp_path, "train")] == [2, 2, 2, 5, 8, 8]
    assert len(command("samples", tmp_path, iteration=4)["samples"]) == 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rampup_batch_size": [2, 3]}, "three numbers"),
        ({"rampup_batch_size": [2, 4, 10]}, "do not lead from 2 to the global batch of 8"),
        ({"muon_momentum": 0.9}, "add --optimizer muon"),
        ({"model": "llama", "squared_relu": True}, "--no-swiglu"),
        ({"checkpoint_activations": True, "recompute_granularity": "selective"}, "contradicts selective"),
    ],
)
def test_a_recipe_that_does_not_add_up_is_refused(corpus, keywords, message):
    with pytest.raises(InputError, match=message):
        train(corpus, **keywords)
