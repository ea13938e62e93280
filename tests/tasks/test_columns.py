"""Which columns the tasks take, and how they read them."""

import pytest

from megatrain import InputError
from megatrain.config.settings import TableSettings
from megatrain.data.chats.dialogues import DialogueColumns
from megatrain.data.tables.table import read_table
from megatrain.tasks.multiple_choice.columns import QuestionColumns
from megatrain.tasks.multiple_choice.config import ChoiceSettings
from tests.helpers import evaluate, finetune, write_rows


@pytest.fixture
def table(tmp_path):
    return lambda *rows: read_table(str(write_rows(tmp_path / "a.jsonl", rows)))


@pytest.mark.parametrize(
    ("row", "chosen"),
    [
        ({"label": 0, "choice2": "b", "choice1": "a"}, "a"),
        ({"choices": ["2", "3", "4", "5"], "answer": "2"}, "2"),
        ({"choices": ["2", "3", "4", "5"], "answer": 0}, "2"),
        ({"choices": ["2", "3", "4", "5"], "answer": 4}, "5"),
        ({"choices": {"text": ["a", "b", "c"], "label": ["1", "2", "3"]}, "answerKey": "1"}, "a"),
    ],
)
def test_the_right_choice(table, row, chosen):
    rows = table({"question": "q"} | row)
    columns = QuestionColumns.choose(rows, TableSettings(), ChoiceSettings()).within(rows, needs_label=True)
    assert columns.offered(rows.rows[0])[columns.answer(rows.rows[0])] == chosen


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"idx": 0}, "no column is a label"),
        ({"x": "x", "why": "y", "label": 0}, "--text-columns"),
        ({"explanation": "it is a", "label": 0}, "--text-columns"),
        ({"label": 1}, "--first-choice"),
    ],
)
def test_doubtful_questions_are_refused(table, more, message):
    with pytest.raises(InputError, match=message):
        QuestionColumns.choose(
            table({"question": "q", "choices": ["a", "b"]} | more), TableSettings(), ChoiceSettings()
        )


def test_labelled_records_are_not_taken_for_plain_text(table):
    with pytest.raises(InputError, match="is a table; add --task"):
        finetune(train_data=table({"text": "a cat", "label": 1}).path)


def test_a_validation_file_must_have_the_training_files_response(table):
    columns = DialogueColumns.choose(table({"question": "q", "answer": "a"}), TableSettings(), True)
    with pytest.raises(InputError, match="no column answer"):
        columns.within(table({"question": "q", "topic": "t"}), TableSettings(), True)


def test_a_validation_file_must_have_the_training_files_question(table):
    columns = DialogueColumns.choose(table({"context": "c", "question": "q", "answer": "a"}), TableSettings(), True)
    assert columns.within(table({"question": "q", "answer": "a"}), TableSettings(), True).prompts == ["question"]
    with pytest.raises(InputError, match="no column question"):
        columns.within(table({"context": "c", "answer": "a"}), TableSettings(), True)


def test_a_response_column_that_is_asked_for_is_never_guessed(table):
    rows = table({"question": "q", "answer": "a", "gold": "g"})
    assert DialogueColumns.choose(rows, TableSettings(label_column="2"), needs_response=False).response == "gold"
    with pytest.raises(InputError, match="did you mean gold"):
        DialogueColumns.choose(rows, TableSettings(label_column="glod"), needs_response=False)


def test_evaluate_reads_a_file_as_the_run_read_its_own(base, tmp_path):
    rows = [{"text": "the", "choice1": "cat", "choice2": "dog sat", "label": 0, "gold": gold} for gold in (1, 1, 2)]
    train, valid = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "valid.jsonl", rows[:2])
    files = {"train_data": train, "valid_data": valid, "save": tmp_path / "run"}
    *_, loss = finetune(load_pretrained=base, task="multiple-choice", label_column="gold", **files)
    assert evaluate(load=tmp_path / "run", data=valid)["loss"] == pytest.approx(loss, abs=1e-5)
