import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.data.collate import pack
from megatrain.models.transformer import Classifier
from megatrain.monitor.scores import classification_scores
from tests.helpers import evaluate, finetune, flags, layout, records, settings_of, stored_tensors


def classify(config="zero0", **keywords):
    return finetune(config, task="classify", **keywords)


def test_classify_learns_selects_and_writes_its_predictions(base, files, tmp_path, capsys):
    words = flags(
        task="classify", load_pretrained=base, lr=0.01, epochs=6, save=tmp_path, validation_metric="matthews", **files
    )
    assert main(["finetune", *words, "--precision", "fp32"]) == 0
    said = capsys.readouterr().out
    assert "new: score.weight; left out: head.weight" in said
    assert "rows cut to --seq-length 15" in said
    results = json.loads((tmp_path / "test_results.json").read_text())
    assert (results["accuracy"], results["epoch"]) == (1, json.loads((tmp_path / "results.json").read_text())["epoch"])
    predictions = [json.loads(line) for line in (tmp_path / "test_predictions.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in predictions] == [
        line.split("\t")[1] for line in files["test_data"].read_text().splitlines()[1:]
    ]
    assert megatrain.load_model(tmp_path).labels == ["cats", "dogs"]
    assert main(["generate", "--load", str(tmp_path)]) == 2
    scores = evaluate(load=tmp_path, data=files["test_data"])
    assert scores == pytest.approx(
        {name: results[name] for name in ["accuracy", "f1", "matthews", "loss"]} | {"total": 7}
    )


def test_packed_rows_give_the_update_of_single_rows_on_any_layout(base, files, pair):
    alone = classify(load_pretrained=base, micro_batch_size=1, **files)
    assert classify(load_pretrained=base, micro_batch_size=8, **files) == pytest.approx(alone, abs=1e-5)
    assert pair(classify, "zero3", load_pretrained=base, micro_batch_size=4, **files) == pytest.approx(alone, abs=1e-5)


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), min_size=1, max_size=7))
def test_a_packed_sequence_is_classified_as_if_alone(sequences):
    torch.manual_seed(0)
    model = Classifier(settings_of(num_layers=1, hidden_size=8, vocab_size=10).model, ["a", "b"])
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    packed, starts = pack([{"tokens": np.array(sequence)} for sequence in sequences])
    packed["ends"] = torch.tensor(starts + [len(sequence) - 1 for sequence in sequences])
    torch.testing.assert_close(model(**packed), torch.cat([model(torch.tensor([sequence])) for sequence in sequences]))
    assert packed["tokens"].numel() <= 2 * sum(map(len, sequences))


def test_a_test_file_needs_no_labels_but_an_unknown_one_is_refused(base, files, tmp_path):
    (other := tmp_path / "other.tsv").write_text("text\nthe cat\n")
    classify(load_pretrained=base, save=tmp_path / "run", **files | {"test_data": other})
    assert json.loads((tmp_path / "run/test_predictions.jsonl").read_text()).keys() == {"prediction", "probability"}
    other.write_text("label\ttext\ncats\tthe cat\nbirds\ta tree\n")
    with pytest.raises(
        InputError, match=r"other.tsv, line 3: the label 'birds' is not among the training labels cats, dogs"
    ):
        classify(load_pretrained=base, **files | {"valid_data": other})


@pytest.mark.slow
def test_a_run_goes_on_with_or_without_its_base_and_in_another_folder(base, files, tmp_path):
    run = {"epochs": 2, "lr": None, **files}
    whole = classify(load_pretrained=base, **run)
    classify(load_pretrained=base, save=tmp_path / "a", exit_interval=9, **run)
    assert classify(load_pretrained=base, load=tmp_path / "a", save=tmp_path / "b", **run) == whole[9:16] + whole[-1:]
    classify(save=tmp_path / "a", exit_interval=10, **run)
    assert classify(save=tmp_path / "a", **run) == whole[10:16] + whole[-1:]


def test_other_validation_rows_start_the_selection_again(base, files, tmp_path):
    (other := tmp_path / "other.tsv").write_text(files["valid_data"].read_text().replace("sat", "ran"))
    classify(load_pretrained=base, save=tmp_path / "run", **files)
    classify(load_pretrained=base, save=tmp_path / "run", epochs=2, **files | {"valid_data": other})
    assert sorted(path.name for path in tmp_path.glob("run/best_step*")) == ["best_step16", "best_step8.superseded"]


def test_a_table_with_no_task_is_refused(files):
    with pytest.raises(InputError, match="add --task classify"):
        megatrain.finetune(**files)


def test_scores_by_hand():
    binary = classification_scores(np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 0, 1]), 2)
    assert binary == pytest.approx({"accuracy": 0.6, "f1": 2 / 3, "matthews": 1 / 6})
    three = classification_scores(np.array([0, 1, 1, 2]), np.array([0, 1, 2, 2]), 4)
    assert three == pytest.approx({"accuracy": 0.75, "f1": 7 / 9, "matthews": 0.7})
    assert classification_scores(np.zeros(2, int), np.array([0, 1]), 2)["matthews"] == 0


def samples_text(model, epoch, context):
    assert len(context.generate("the ", max_new_tokens=3)) <= 3
    return context.evaluate(context.valid_data).scores


def finetune_lm(**keywords):
    return megatrain.finetune(deepspeed_config=layout("zero3"), end_of_epoch_callback=samples_text, **keywords)


def test_lm_finetunes_on_text_and_a_callback_can_generate_under_zero3(base, corpus, tmp_path, pair):
    pair(finetune_lm, load_pretrained=base, train_data=corpus, valid_data=corpus, epochs=2, lr=0.01, save=tmp_path)
    _, first, second = (entry["scores"] for entry in records(tmp_path, "epoch"))
    assert second["loss"] < first["loss"] == pytest.approx(math.log(first["perplexity"]))


def test_a_warm_start_takes_what_fits_only_when_asked(base, corpus, tmp_path, capsys):
    run = {"load_pretrained": base, "train_data": corpus, "train_iters": 1, "lr": 0, "num_layers": 3}
    with pytest.raises(InputError, match="--num-layers was 2, and is now 3"):
        megatrain.finetune(**run)
    with pytest.raises(InputError, match=r"blocks.2.* is absent there.*--ignore-mismatched-layers"):
        megatrain.finetune(**run, ignore_layers="head")
    with pytest.raises(InputError, match="--ignore-layers hed matches no tensor"):
        megatrain.finetune(**run, ignore_layers="hed")
    megatrain.finetune(
        **run, ignore_layers=["blocks.*.feed_forward.out"], ignore_mismatched_layers=True, seed=5, save=tmp_path
    )
    assert "left out: blocks.0.feed_forward.out.weight, blocks.1.feed_forward.out.weight" in capsys.readouterr().out
    before, after = stored_tensors(base / "best"), stored_tensors(tmp_path / "global_step1")
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        f"weights/blocks.{layer}.feed_forward.out.weight" for layer in (0, 1)
    }
