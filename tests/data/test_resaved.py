"""A file that a spreadsheet or an editor has saved again reads as the clean one."""

import csv
import io

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.data.tables.cells import cell, find_labels, number_of, read_numbers
from megatrain.data.tables.columns import Columns
from megatrain.data.tables.table import read_table
from megatrain.utils import reading
from tests.helpers import finetune, records, train

ROWS = [
    ("Un café très agréable, vraiment", "good"),
    ('Le "chef" était fâché; dommage', "bad"),
    ("Déjà vu à la télévision", "bad"),
    ("Une très belle soirée d'été", "good"),
]
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
ends = st.sampled_from(["\n", "\r\n", "\r"])


def examples(path):
    table = read_table(str(path))
    columns = Columns.choose(table, (), None)
    labels = find_labels(table, columns.label, print)
    return [(cell(row, *columns.texts), labels[number_of(row, columns.label, labels)].lower()) for row in table.rows]


def save(path, rows, delimiter=",", end="\n", encoding="utf-8", quoting=csv.QUOTE_MINIMAL):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


@given(
    st.sampled_from(",;\t|"),
    ends,
    encodings,
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [("text", "label")], [(" Text ", "LABEL")], [("Reviews, 2024",), (), ("Text", "Label")]])
    | st.just([("Reviews", ""), ("", ""), ("text", "label")]),
    st.sampled_from([[], [()], [("", "")]]),
    st.sampled_from(["good", " Good ", "GOOD"]),
)
def test_a_table(tmp_path_factory, delimiter, end, encoding, quoting, top, gap, spelling):
    rows = [*top, *ROWS[:2], *gap, ROWS[2], (ROWS[3][0], spelling), *gap]
    path = tmp_path_factory.mktemp("table") / ("t.tsv" if delimiter == "\t" else "t.csv")
    assert examples(save(path, rows, delimiter, end, encoding, quoting)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("t.tsv", '"Translate:\nhello"\tbon jour\nyes\toui\n', [["Translate:\nhello", "bon jour"], ["yes", "oui"]]),
        ("t.tsv", "hello there\t\nfine day\t1\n", [["hello there", ""], ["fine day", "1"]]),
        ("t.csv", "text,\nfine,pos\n", [["fine", "pos"]]),
        ("t.csv", "text\nit is good; really\nplain\n", [["it is good; really"], ["plain"]]),
        ("t.tsv", "text\nfine, really\nwell, text\n", [["fine, really"], ["well, text"]]),
        ("t.csv", "Exported,2024-01-01\ntext,label\nfine,1\n", [["fine", "1"]]),
        ("t.csv", "Houses\nArea (m2);Price\n7,5;3\n", [["7,5", "3"]]),
    ],
)
def test_no_row_is_taken_for_a_title_nor_text_for_a_delimiter(tmp_path, name, text, rows):
    (tmp_path / name).write_text(text)
    assert [list(row.cells.values()) for row in read_table(str(tmp_path / name)).rows] == rows


@pytest.mark.parametrize("content", [b"d\xc3\xa9j\xc3\xa0\ncaf\xc3", b"d\xe9j\xe0 vu\ntr\xe8s bien\ncaf\xc3\xa9\n"])
def test_cut_or_mixed_utf8_is_no_code_page(tmp_path, content):
    (tmp_path / "c.txt").write_bytes(content)
    with pytest.raises(InputError, match="UTF-8"):
        list(reading.read_lines(tmp_path / "c.txt"))


def test_a_table_and_a_corpus_in_parquet(tmp_path):
    texts, labels = zip(*ROWS, strict=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "Label": labels}), path := tmp_path / "t.parquet")
    assert examples(path) == ROWS
    (tmp_path / "t.jsonl").write_text("".join('{"text": "' + text.replace('"', '\\"') + '"}\n' for text in texts))
    ours, theirs = (train(each, split="1", train_iters=2).losses for each in (path, tmp_path / "t.jsonl"))
    assert ours == theirs
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="no whole Parquet file"):
        examples(path)


@given(encodings, ends)
def test_a_corpus(tmp_path_factory, encoding, end):
    (path := tmp_path_factory.mktemp("corpus") / "c.txt").write_bytes(
        "".join(t + end for t, _ in ROWS).encode(encoding)
    )
    assert [line for _, line in reading.read_lines(path)] == [text + "\n" for text, _ in ROWS]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сегодня в городе была хорошая погода, и мы долго гуляли по старому парку.\n", "cp1251"),
        ("Výborný film, vřele doporučuji. Obsluha byla velmi špatná.\n", "cp1250"),
        ("Harika bir film, çok beğendim. Hızlı kargo, ürün kaliteli.\n", "cp1254"),  # noqa: RUF001
        ("Kitűnő film, ajánlom. Gyors szállítás, jó minőség.\n", "cp1250"),
        ("Odličan film, preporučujem. Više neću kupiti.\n", "cp1250"),
        ("今天天气很好，我们在公园里散步了很长时间，然后一起去吃了晚饭。\n", "gb18030"),  # noqa: RUF001
        ("今日はとても天気が良かったので、私たちは公園を長い間散歩しました。\n", "cp932"),
    ],
)
def test_other_code_pages_are_recognised_and_named(tmp_path, capsys, text, encoding):
    (tmp_path / "c.txt").write_bytes(text.encode(encoding) * 3)
    assert [line for _, line in reading.read_lines(tmp_path / "c.txt")] == [text] * 3
    assert f"read as {encoding}" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_run_file(tmp_path, corpus, encoding):
    text = (
        f"# déjà réglé\r\ndata_path: {corpus}\r\ntokenizer: char\r\nsplit: '1'\r\nseq_length: 8\r\ntrain_iters: 7\r\n"
    )
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), "--preset", "gpt-30m"]) == 0


@given(
    st.lists(st.tuples(*[st.integers(-9999, 9999).map(lambda n: n / 4)] * 2), min_size=1, max_size=5),
    st.sampled_from(";\t,"),
)
def test_decimal_commas(tmp_path_factory, rows, delimiter):
    written = [[f"{number:.2f}".replace(".", ",") for number in row] for row in rows]
    path = save(tmp_path_factory.mktemp("numbers") / "n.csv", [("x", "y"), *written], delimiter)
    assert read_numbers(str(path), None, (), None)[1].tolist() == [list(row) for row in rows]


def test_what_is_ambiguous_or_beyond_a_limit_is_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="1,234"):
        read_numbers(str(save(tmp_path / "n.csv", [("x", "y"), ("1,234", "1"), ("5,678", "2")], ";")), None, (), None)
    with pytest.raises(InputError, match="remove any title"):
        examples(save(tmp_path / "t.csv", [("A title",), *ROWS]))
    for depth in (101, 100_000):
        (tmp_path / "t.jsonl").write_text('{"a": ' + "[" * depth + "]" * depth + "}\n")
        with pytest.raises(InputError, match="line 1"):
            examples(tmp_path / "t.jsonl")
    monkeypatch.setattr(reading, "LONGEST_LINE", 20)
    with pytest.raises(InputError, match="line 2: longer than 20 characters"):
        examples(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("training", "validation", "rows", "labels"),
    [("trec/train_5500.label", "trec/TREC_10.label", 5452, 6), ("sst2/train.tsv", "sst2/dev.tsv", 6920, 2)],
)
@pytest.mark.slow
def test_real_tables_train_as_they_are(shared, tmp_path, training, validation, rows, labels):
    found = examples(shared / training)
    assert (len(found), len({label for _, label in found})) == (rows, labels)
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "seq_length": 32, "tokenizer": "char"}
    data = {"train_data": shared / training, "valid_data": shared / validation}
    finetune(task="classify", global_batch_size=512, micro_batch_size=32, save=tmp_path, **sizes, **data)
    assert records(tmp_path, "epoch")[0]["scores"]["accuracy"] > 0.8 / labels


def test_a_code_page_is_found_after_a_long_stretch_of_ascii(tmp_path):
    (tmp_path / "c.txt").write_bytes(b"plain words\n" * 50_000 + ROWS[0][0].encode("cp1252"))
    assert list(reading.read_lines(tmp_path / "c.txt"))[-1] == (50_001, ROWS[0][0])


@pytest.mark.parametrize(
    ("text", "prices"),
    [
        ("x;y\n1;250.000\n2;1.250.000\n", [250_000, 1_250_000]),
        ("x;y\n1,5;250.000\n2;3.000\n", [250_000, 3000]),
        ("x;y\n1.5;250.000\n2;3.000\n", [250, 3]),
        ("x\ty\n1\t250,000\n2\t1,250,000\n", [250_000, 1_250_000]),
        ("x;y\n1;250\xa0000\n2;3'000\n", [250_000, 3000]),
        ("x,y\n1,250.000\n2,3.125\n", [250, 3.125]),
        ("x;y\n1;250.000\n2;3.000\n", None),
        ("x\ty\n1\t250.000\n2\t3\n", None),
    ],
)
def test_thousands_are_read_where_the_table_shows_its_decimal_mark(tmp_path, text, prices):
    (tmp_path / "n.csv").write_text(text)
    if prices:
        assert read_numbers(str(tmp_path / "n.csv"), None, (), None)[1][:, 1].tolist() == prices
    else:
        with pytest.raises(InputError, match=r"line 2: column y holds '250\.000', which could have thousands"):
            read_numbers(str(tmp_path / "n.csv"), None, (), None)
