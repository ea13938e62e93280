"""Files with no labels get predictions, and no predictions replace a file unasked."""

import json

import pytest

from megatrain.commands.main import main
from tests.helpers import evaluate, finetune, flags, write_rows

SMALL = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "engine": "ddp"}
TEXTS = ["the cat, sat", "a dog", "the dog, sat, sat"]


@pytest.fixture(scope="module")
def classifier(files, tmp_path_factory):
    """The run, and its predictions for the texts when they have labels."""
    folder = tmp_path_factory.mktemp("classifier")
    labelled = write_rows(folder / "labelled.jsonl", [{"text": text, "label": "cats"} for text in TEXTS])
    finetune(task="classify", train_data=files["train_data"], test_data=labelled, save=folder / "run", **SMALL)
    rows = map(json.loads, (folder / "run/test_predictions.jsonl").read_text().splitlines())
    return folder / "run", [{name: row[name] for name in ["prediction", "probability"]} for row in rows]


@pytest.mark.parametrize(
    ("name", "top", "line", "id_key"),
    [
        ("a.txt", "", "{text}", None),
        ("a.csv", "Text\n", '"{text}"', None),
        ("a.csv", "id;text\n", "{id};{text}", "id"),
        ("a.tsv", "index\tsentence\n", "{id}\t{text}", "index"),
        ("a.tsv", "PhraseId\tSentence\n", "{id}\t{text}", "phraseid"),
        ("a.tsv", "", "{id}\t{text}", "id"),
        ("a.tsv", "idx\ttext\tlabel\n", "{id}\t{text}\t-1", "idx"),
        ("a.jsonl", "", '{{"review_id": "{id}", "text": "{text}", "label": null}}', "review_id"),
    ],
)
def test_a_file_with_no_labels_gets_predictions_with_its_ids(classifier, files, tmp_path, name, top, line, id_key):
    run, predictions = classifier
    (data := tmp_path / name).write_text(top + "\n".join(line.format(id=7 + n, text=t) for n, t in enumerate(TEXTS)))
    expected = [pytest.approx(row | ({id_key: str(7 + n)} if id_key else {})) for n, row in enumerate(predictions)]
    assert evaluate(load=run, data=data) == {"total": 3, "predictions": expected}
    finetune(task="classify", train_data=files["train_data"], test_data=data, save=tmp_path / "run", **SMALL)
    assert list(map(json.loads, (tmp_path / "run/test_predictions.jsonl").read_text().splitlines())) == expected


def test_a_classifier_of_one_text_is_given_no_pair_and_no_other_column(classifier, tmp_path, capsys):
    run, predictions = classifier
    pairs = write_rows(tmp_path / "a.jsonl", [{"premise": "a cat", "hypothesis": "a dog", "label": "cats"}])
    assert main(["evaluate", *flags(load=run, data=pairs)]) == 2
    assert "has 2 texts in each row" in capsys.readouterr().err
    sourced = write_rows(tmp_path / "b.jsonl", [{"text": text, "source": "web"} for text in TEXTS * 3])
    assert evaluate(load=run, data=sourced)["predictions"] == list(map(pytest.approx, predictions * 3))


def test_predictions_for_a_list_with_blank_lines_have_their_line(classifier, tmp_path):
    (tmp_path / "a.txt").write_text("a cat\n\na dog\n")
    assert [row["line"] for row in evaluate(load=classifier[0], data=tmp_path / "a.txt")["predictions"]] == [1, 3]


def test_questions_and_prompts_with_no_answers_get_predictions(base, tmp_path):
    questions = write_rows(tmp_path / "a.jsonl", [{"id": 5, "choices": ["cat", "dog"], "question": "the"}])
    (row,) = evaluate(load=base, task="multiple-choice", data=questions)["predictions"]
    assert (list(row), row["id"]) == (["id", "prediction", "probability"], 5)
    (tmp_path / "a.txt").write_text("the cat\na dog\n")
    rows = evaluate(load=base, task="sft", data=tmp_path / "a.txt", drop_unknown_characters=True)["predictions"]
    assert [list(row) for row in rows] == [["prediction"]] * 2


def test_predictions_replace_neither_the_data_nor_earlier_ones(classifier, tmp_path, capsys):
    data, earlier = write_rows(tmp_path / "a.jsonl", [{"text": "a cat"}]), tmp_path / "earlier.jsonl"
    (tmp_path / "link.jsonl").symlink_to(data)
    earlier.write_text("earlier")
    for output, more, message in [("link.jsonl", {"overwrite": True}, "reads"), ("earlier.jsonl", {}, "--overwrite")]:
        assert main(["evaluate", *flags(load=classifier[0], data=data, predictions=tmp_path / output, **more)]) == 2
        assert message in capsys.readouterr().err
    assert ("a cat" in data.read_text(), earlier.read_text()) == (True, "earlier")
    evaluate(load=classifier[0], data=data, predictions=earlier, overwrite=True)
    assert "prediction" in earlier.read_text()


def test_the_log_counts_held_out_rows_that_are_training_rows(tmp_path, capsys):
    training, validation = (
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text, "label": n % 2} for n, text in enumerate(texts)])
        for name, texts in [("train", "abcd"), ("valid", "bxcy")]
    )
    finetune(task="classify", train_data=training, valid_data=validation, **SMALL)
    assert "2 are also training rows" in capsys.readouterr().out
