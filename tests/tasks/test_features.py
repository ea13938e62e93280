"""How the table tasks take ClassLabels and Arrow's nulls, and what they say of input that they do not use."""

import json
from pkgutil import resolve_name

import pyarrow.parquet
import pytest
from datasets import ClassLabel, Dataset

from megatrain import InputError
from megatrain.config.settings import TableSettings
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import read_table
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.registry import TABLE_TASKS
from tests import chat_styles
from tests.helpers import evaluate, finetune, write_rows

ASKED, ANSWERED = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def task_for(name, path, trained=None, tokenizer=None, columns=None, **own):
    kind, table = TABLE_TASKS[name], read_table(str(path))
    frame = Frame(tokenizer or ByteTokenizer(), 999, None, "rows")
    return resolve_name(kind.builder)(
        TaskInputs(table, columns or TableSettings(), kind.settings(**own), frame, print, trained)
    )


def rows_of(name, path, **keywords):
    return task_for(name, path, **keywords).read(read_table(str(path)), needs_label=True)


def labels_in(task, path):
    return [task.head_labels[example["label"]] for example in task.read(read_table(str(path)), needs_label=False)]


def classes(path, names, labels, **columns):
    rows = {"text": [f"row {number}" for number in range(len(labels))], "label": labels, **columns}
    Dataset.from_dict(rows).cast_column("label", ClassLabel(names=names)).to_parquet(path)
    return path


def plain(path, labels):
    return write_rows(path, [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)])


def test_classes_are_matched_by_name_and_numbers_by_the_training_order(tmp_path):
    task = task_for("classify", classes(tmp_path / "a.parquet", ["good", "unused", "bad"], [0, 2, -1]))
    assert task.head_labels == ["good", "bad"]
    for path in [
        classes(tmp_path / "b.parquet", ["bad", "good"], [0, -1, 1]),
        plain(tmp_path / "names.jsonl", ["bad", "good"]),
        plain(tmp_path / "numbers.jsonl", [2, 0]),
    ]:
        assert labels_in(task, path) == ["bad", "good"]
    assert "1 left out as having no label" in rows_of("classify", tmp_path / "a.parquet").facts
    withheld = task.read(read_table(str(classes(tmp_path / "c.parquet", ["bad", "good"], [-1, -1]))), False)
    assert (len(withheld), "no label" in withheld.facts) == (2, True)


def test_shards_and_cards_name_their_own_classes(tmp_path):
    classes(tmp_path / "1.parquet", ["no", "yes"], [0]), classes(tmp_path / "2.parquet", ["yes", "no"], [0])
    assert labels_in(task_for("classify", tmp_path), tmp_path) == ["no", "yes"]
    (folder := tmp_path / "card").mkdir()
    plain(folder / "train.jsonl", [1, "no"])
    feature = "{name: label, dtype: {class_label: {names: {'0': 'no', '1': 'yes'}}}}"
    (folder / "README.md").write_text(f"---\ndataset_info:\n  features:\n  - {feature}\n---\n")
    assert labels_in(task_for("classify", folder), folder) == ["yes", "no"]


def test_a_run_that_learnt_a_class_labels_numbers_has_the_same_examples(tmp_path):
    named = classes(tmp_path / "a.parquet", ["z", "y", "x"], [2, 0, 2])
    numbered = plain(tmp_path / "a.jsonl", [2, 0, 2])
    assert rows_of("classify", named).fingerprint == rows_of("classify", numbered).fingerprint
    assert labels_in(task_for("classify", named, trained=["0", "2"]), named) == ["2", "0", "2"]
    other_order = classes(tmp_path / "b.parquet", ["x", "z"], [0, 1])
    assert labels_in(task_for("classify", named, trained=["0", "2"], class_names=tuple("zyx")), other_order) == [
        "2",
        "0",
    ]


def test_cloze_and_regression_count_classes_in_the_training_order(tmp_path):
    first, second = (classes(tmp_path / f"{names}.parquet", list(names), [0, 1]) for names in ("ab", "ba"))
    cloze = TableSettings(pattern="{text} [MASK]", label_words=("0=x", "1=y"))
    for task in [task_for("classify", first, columns=cloze), task_for("classify", first, regression=True)]:
        assert [example["label"] for example in task.read(read_table(str(second)), needs_label=True)] == [1, 0]


def test_labels_that_could_be_names_or_numbers_are_refused(tmp_path):
    swapped = classes(tmp_path / "a.parquet", ["1", "0"], [0, 1])
    with pytest.raises(InputError, match="could be the names"):
        labels_in(task_for("classify", swapped), plain(tmp_path / "a.jsonl", [0, 1]))
    with pytest.raises(InputError, match="could be the names"):
        labels_in(task_for("classify", swapped, trained=["0", "1"]), swapped)


def test_a_run_remembers_the_names_of_its_classes(tmp_path):
    named = classes(tmp_path / "a.parquet", ["good", "bad"], [0, 1, 1])
    finetune(task="classify", train_data=named, num_layers=1, hidden_size=16, save=tmp_path / "run")
    others = [plain(tmp_path / "a.jsonl", [0, 1, 1]), classes(tmp_path / "b.parquet", ["bad", "good"], [1, 0, 0])]
    first, *rest = [evaluate(load=tmp_path / "run", data=path)["loss"] for path in [named, *others]]
    assert rest == [first, first]


@pytest.mark.parametrize(("names", "answer"), [("BA", 1), ("12", 0), ("21", 1), (["first", "second"], 0), ("yx", 1)])
def test_a_class_label_names_a_choice(tmp_path, names, answer):
    path = classes(tmp_path / "a.parquet", list(names), [0, -1], choices=[["x", "y"]] * 2)
    assert [example["label"] for example in rows_of("multiple-choice", path)] == [answer]


def calling(name, **arguments):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    return {"tools": tools, "messages": [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]}


def test_the_nulls_that_arrow_adds_are_not_learnt_and_the_users_are(tmp_path):
    tokenizer = chat_styles.ours("bytes", chat_styles.plain("tagged calls"))

    def learnt(name):
        rows = rows_of("sft", tmp_path / name, tokenizer=tokenizer)
        return [tokenizer.decode(example["sequences"][0]["tokens"].tolist()) for example in rows]

    rows = [calling("weather", city="Oslo"), calling("clock", zone="UTC")]
    write_rows(tmp_path / "a.jsonl", rows)
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write_rows(tmp_path / "exported.jsonl", table.to_pylist())
    Dataset(table).to_csv(tmp_path / "a.csv")
    assert learnt("a.parquet") == learnt("exported.jsonl") == learnt("a.csv") == learnt("a.jsonl")
    write_rows(tmp_path / "own.jsonl", [calling("clock", zone=None)])
    assert '"zone": null' in learnt("own.jsonl")[0]


@pytest.mark.parametrize(
    ("task", "row", "named"),
    [
        ("dpo", {"question": "a", "history": [["x", "y"]], "chosen": "b", "rejected": "c"}, "not used: history"),
        (
            "dpo",
            {"context": "x", "chosen": [ASKED, ANSWERED], "rejected": [ASKED, ANSWERED | {"content": "c"}]},
            "column context",
        ),
        ("multiple-choice", {"question": "a", "hint": "x", "choices": ["b", "c"], "label": 0}, "not used: hint"),
        ("sft", {"prompt": "a", "response": "b", "doc_id": "some words"}, "not used: doc_id"),
        ("sft", {"messages": [ASKED, ANSWERED | {"reasoning_content": "x"}]}, "reasoning_content of a message"),
        ("sft", {"messages": [ASKED, ANSWERED], "documents": [{"text": "x"}]}, "column documents"),
        ("sft", {"system": "x", "messages": [ASKED | {"role": "system"}, ASKED, ANSWERED]}, "column system"),
    ],
)
@pytest.mark.parametrize("template", [None, "{% for m in messages %}<turn>{{ m.role + ':' + m.content }}{% endfor %}"])
def test_what_is_not_used_is_named(tmp_path, task, row, named, template):
    columns = TableSettings(text_columns=("question",) if task == "multiple-choice" else ())
    path, tokenizer = write_rows(tmp_path / "a.jsonl", [row]), chat_styles.ours("bytes", template)
    assert named in ", ".join(rows_of(task, path, tokenizer=tokenizer, columns=columns).facts)


def test_a_key_that_the_template_writes_is_not_named(tmp_path):
    tokenizer = chat_styles.ours("bytes", "{% for m in messages %}<turn>{{ m.name }}:{{ m.content }}{% endfor %}")
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [ASKED | {"name": "ann"}, ANSWERED | {"weight": 1}]}])
    assert "not used" not in ", ".join(rows_of("sft", path, tokenizer=tokenizer).facts)


def test_dpo_does_not_guess_whether_a_passage_is_part_of_the_prompt(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"passage": "x", "question": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(InputError, match="passage may or may not belong in the prompt"):
        task_for("dpo", path)


def test_messages_in_a_cell_are_a_chat_or_are_refused(tmp_path):
    row = {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [ANSWERED | {"content": "c"}]}
    cells = [json.dumps(value) for value in row.values()]
    (tmp_path / "a.tsv").write_text("\t".join(row) + "\n" + "\t".join(cells))
    for task in ("sft", "dpo"):
        assert (
            rows_of(task, tmp_path / "a.tsv").fingerprint
            == rows_of(task, write_rows(tmp_path / "a.jsonl", [row])).fingerprint
        )
    (tmp_path / "a.tsv").write_text(f"prompt\tresponse\n{cells[0]}\t{cells[1][:-3]}")
    with pytest.raises(InputError, match="line 2: response looks like messages"):
        task_for("sft", tmp_path / "a.tsv")
