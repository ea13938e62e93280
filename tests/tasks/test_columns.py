"""Which columns the tasks take, and how they read them."""

import pytest

from megatrain import InputError
from megatrain.config.settings import TableSettings
from megatrain.data.dialogues import DialogueColumns, DialogueReader
from megatrain.data.questions import QuestionColumns
from megatrain.data.tables import read_table
from megatrain.data.tokenizer import ByteTokenizer
from tests.helpers import evaluate, finetune, write_rows


@pytest.fixture
def table(tmp_path):
    return lambda *rows: read_table(str(write_rows(tmp_path / "a.jsonl", rows)))


@pytest.mark.parametrize(
    ("row", "chosen"),
    [
        ({"label": 0, "choice2": "b", "choice1": "a"}, "a"),
        ({"choices": ["2", "3", "4", "5"], "answer": "2"}, "2"),
        ({"choices": ["2", "3", "4", "5"], "answer": 2}, "4"),
        ({"choices": {"text": ["a", "b", "c"], "label": ["1", "2", "3"]}, "answerKey": "1"}, "a"),
    ],
)
def test_the_right_choice(table, row, chosen):
    rows = table({"question": "q"} | row)
    columns = QuestionColumns.choose(rows, TableSettings()).within(rows, needs_label=True)
    assert columns.offered(rows.rows[0])[columns.answer(rows.rows[0])] == chosen


@pytest.mark.parametrize(
    ("more", "message"), [({"idx": 0}, "no column is a label"), ({"x": "x", "why": "y", "label": 0}, "--text-columns")]
)
def test_doubtful_questions_are_refused(table, more, message):
    with pytest.raises(InputError, match=message):
        QuestionColumns.choose(table({"question": "q", "choices": ["a", "b"]} | more), TableSettings())


USER, ASSISTANT = ({"role": role, "content": role[0]} for role in ["user", "assistant"])


@pytest.mark.parametrize(
    ("row", "turn"),
    [
        ({"problem": "1+2", "topic": "sums", "result": 3}, ("1+2\n", "3")),
        ({"system": "s", "ask": "q", "response": "r"}, ("s\nq\n", "r")),
        ({"prompt": "def f():\n", "completion": "    return 1\n"}, ("def f():\n", "    return 1")),
        ({"prompt": [USER], "completion": [ASSISTANT]}, ("User: u\nAssistant:", " a")),
        ({"system": "s", "conversations": [USER, ASSISTANT]}, ("System: s\nUser: u\nAssistant:", " a")),
    ],
)
def test_what_is_given_and_what_is_learned(table, row, turn):
    rows = table(row)
    columns = DialogueColumns.choose(rows, TableSettings(), needs_response=True)
    assert DialogueReader(ByteTokenizer()).read(rows.rows[0], columns).turns == [turn]


def test_a_validation_file_must_have_the_training_files_response(table):
    columns = DialogueColumns.choose(table({"question": "q", "answer": "a"}), TableSettings(), True)
    with pytest.raises(InputError, match="no column answer"):
        columns.within(table({"question": "q", "topic": "t"}), TableSettings(), True)


def test_a_mark_that_ends_the_whole_chat_ends_no_turn():
    reader = DialogueReader(ByteTokenizer())
    reader.template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}<eos>"
    assert reader.end_of_turn() == "<end>"


def test_evaluate_reads_a_file_as_the_run_read_its_own(base, tmp_path):
    rows = [{"text": "the", "choice1": "cat", "choice2": "dog sat", "label": 0, "gold": gold} for gold in (1, 1, 2)]
    train, valid = write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "valid.jsonl", rows[:2])
    files = {"train_data": train, "valid_data": valid, "save": tmp_path / "run"}
    *_, loss = finetune(load_pretrained=base, task="multiple-choice", label_column="gold", **files)
    assert evaluate(load=tmp_path / "run", data=valid)["loss"] == pytest.approx(loss, abs=1e-5)
