import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.tables.cells import find_labels
from megatrain.data.tables.columns import Columns
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import read_table
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.tasks.classify.task import Classification


def table_of(folder, text, name="a.tsv"):
    (folder / name).write_text(text)
    return read_table(str(folder / name))


def delimited(delimiter, header):
    def write(rows):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([[" Text", "LABEL"]] * header + rows)
        return text.getvalue()

    return write


FORMS = {
    "a.csv": delimited(",", True),
    "bare.csv": delimited(",", False),
    "semicolons.csv": delimited(";", True),
    "a.tsv": delimited("\t", True),
    "bare.tsv": delimited("\t", False),
    "a.jsonl": lambda rows: "".join(json.dumps({"text": text, "label": int(label)}) + "\n" for text, label in rows),
    "a.json": lambda rows: json.dumps([{"text": text, "label": label} for text, label in rows], indent=2),
}
TEXTS = st.text('ab é",;\n\t', max_size=8).map(lambda middle: f"<{middle}>")


@given(
    st.lists(st.tuples(TEXTS, st.sampled_from("01")).map(list), min_size=1, max_size=5), st.sampled_from(list(FORMS))
)
def test_every_form_gives_the_same_rows(tmp_path, rows, form):
    table = table_of(tmp_path, FORMS[form](rows), form)
    assert [[str(value) for value in row.cells.values()] for row in table.rows] == rows
    assert table.columns == (["0", "1"] if "bare" in form else ["text", "label"])


def test_stray_quotes_in_a_tsv_are_text(tmp_path):
    table = table_of(tmp_path, '"He said, go.\t1\nand went."\t0\n')
    assert [row.cells["0"] for row in table.rows] == ['"He said, go.', 'and went."']


@pytest.mark.parametrize(
    ("text", "texts", "label"),
    [
        ("idx\tlabel\tq1\tq2\n0\tx\ta\tb\n", ["q1", "q2"], "label"),
        ("review\tsentiment\ngood\tpos\n", ["review"], "sentiment"),
        ("7\tgood\tpos\n8\tbad\tneg\n", ["1"], "2"),
        ("\treview-text\tmood\n0\tgood\tpos\n", ["review-text"], "mood"),
        ("labels\ttext\n1\tgood\n", ["text"], "labels"),
        ("play music\tmusic\nwake me\talarm\n", ["0"], "1"),
        ("good\tpos\nfine\tpos\n", ["0"], "1"),
    ],
)
def test_default_columns(tmp_path, text, texts, label):
    assert Columns.choose(table_of(tmp_path, text), (), None) == Columns(texts, label)


@pytest.mark.parametrize(
    ("training", "test", "expected"),
    [
        ("a b\t1\n", "index\tsentence\n0\tgood\n", Columns(["sentence"], None)),
        ("a b\t1\n", "great\nawful\n", Columns(["0"], None)),
        ("text\tlabel\na\t1\n", "labels\ttext\n1\tgood\n", Columns(["text"], "labels")),
        ("text\tlabel\na\t1\n", "good\t-1\n", Columns(["0"], None)),
        ("id\ttext\tlabel\n0\ta\t1\n", "good\t1\n", None),
    ],
)
def test_a_test_file_is_matched_to_the_training_file_or_refused(tmp_path, training, test, expected):
    training = table_of(tmp_path, training)
    (tmp_path / "b.tsv").write_text(test)
    columns, test = Columns.choose(training, (), None), read_table(str(tmp_path / "b.tsv"), like=training)
    if expected:
        assert columns.within(test, training, needs_label=False) == expected
    else:
        with pytest.raises(InputError, match="do not match"):
            columns.within(test, training, needs_label=False)


def test_a_flag_settles_a_header_that_could_be_a_row(tmp_path):
    (tmp_path / "a.csv").write_text("good,pos\nbad,neg\n")
    with pytest.raises(InputError, match="add --header or --no-header"):
        read_table(str(tmp_path / "a.csv"))
    assert [len(read_table(str(tmp_path / "a.csv"), header).rows) for header in (True, False)] == [1, 2]


def examples_of(folder, text, length=99, texts=(), label=None):
    table = table_of(folder, text)
    columns = Columns.choose(table, texts, label)
    labels, frame = find_labels(table, columns.label, print), Frame(ByteTokenizer(), length, None, packing="rows")
    return Classification(table, columns, labels, frame).read(table, needs_label=True)


@given(st.integers(0, 12), st.integers(0, 12), st.integers(4, 20))
def test_a_pair_is_cut_to_fit_from_its_longer_text_and_counted(tmp_path, first, second, length):
    examples = examples_of(tmp_path, f"s1\ts2\tlabel\n{'a' * first}\t{'b' * second}\t10\nc\td\t9\n", length)
    tokens, excess = examples[0]["sequences"][0]["tokens"].tolist(), first + second + 2 - length
    for _ in range(excess):
        first, second = (first - 1, second) if first > second else (first, second - 1)
    kept = tokens.count(ord("a")), tokens.count(ord("b"))
    assert kept == (first, second) or (excess > 0 and kept == (first - 1, second + 1) == (second, first))
    assert tokens == [*b"a" * kept[0], 256, *b"b" * kept[1], 256]
    assert ("1 row cut" in examples.facts[-1], examples[0]["label"]) == (excess > 0, 1)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("", {}, "a.tsv holds no rows"),
        ("text\tlabel\n", {}, "holds no rows"),
        ("a b.\t1\nc\n", {}, "a.tsv, line 2: 1 fields, where line 1 has 2"),
        ("text\tlabel\na\t1\nb\t\n", {}, "line 3: the label is empty"),
        ("text\tlabel\na\t1\nb\t0\nc\tn/a\n", {}, "line 4: the label 'n/a' stands among numbers"),
        ("text\tlabel\na\t1\nb\t0\nc\t1\nTotal\t2\n", {}, "line 5 looks like a row of totals"),
        ("text\tlabel\n\t1\n\t0\n", {}, "the column text is empty"),
        ("text\tlabel\na\t1\nb\t1\n", {}, "only one label"),
        ("text\tlabel\na\t1\n", {"label": "lable"}, "line 1: no column lable among text, label; did you mean label"),
        ("a\tb\tc\tlabel\nx\ty\tz\t1\n", {}, "name the model's inputs with --text-columns"),
    ],
)
def test_a_bad_table_is_refused_naming_the_file_and_line(tmp_path, text, keywords, message):
    with pytest.raises(InputError, match=message):
        examples_of(tmp_path, text, **keywords)


def test_numbers_have_one_spelling_and_a_label_with_one_row_is_named(tmp_path, capsys):
    examples = examples_of(tmp_path, "a.\t1\t\nb.\t1.0\t\nc.\t1.00E+00\t\nd.\t0\t\n")
    assert [example["label"] for example in examples] == [1, 1, 1, 0]
    assert "line 4: no other row has the label '0'" in capsys.readouterr().out


def test_sst2_is_read_as_it_is(shared):
    table = read_table(str(shared / "sst2/train.tsv"))
    assert (len(table.rows), table.has_header, sum(row.cells["1"] == "1" for row in table.rows)) == (6920, False, 3610)
