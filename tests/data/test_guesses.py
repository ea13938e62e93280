"""A table's header, label and texts are guessed only where one reading is possible."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.tables.cells import find_labels, number_of
from megatrain.data.tables.columns import Columns
from megatrain.data.tables.table import read_table

TEXTS = [f"film number {number} was {word}" for number, word in enumerate(["fine", "dull"] * 6)]
CELLS = {
    "text": TEXTS,
    "more": [f"and a remark on {text}" for text in TEXTS],
    "class": ["pos", "neg"] * 6,
    "number": ["1", "0"] * 6,
    "other classes": ["en", "fr", "de"] * 4,
    "stars": ["1", "2", "3"] * 4,
    "code": [f"s{number}x" for number in range(12)],
    "count": list(map(str, range(12))),
}


@pytest.fixture
def table(tmp_path):
    def write(top, *kinds, **keywords):
        rows = "".join(",".join(row) + "\n" for row in zip(*(CELLS[kind] for kind in kinds), strict=True))
        (tmp_path / "a.csv").write_text(top + rows)
        return read_table(str(tmp_path / "a.csv"), **keywords)

    return write


@pytest.mark.parametrize(
    ("top", "kinds", "texts", "label"),
    [
        ("text,label,label_text\n", ["text", "number", "class"], ["text"], "label"),
        ("verdict,opinion,label\n", ["class", "text", "number"], ["opinion"], "label"),
        ("Review Text,Overall Mood\n", ["text", "class"], ["review text"], "overall mood"),
        ("What did you think of it?,Stars given\n", ["text", "number"], ["what did you think of it?"], "stars given"),
        ("Survey 2024,\n,\nReview Text,Overall Mood\n", ["text", "class"], ["review text"], "overall mood"),
        ("Survey 2024\nopinion,mood\n", ["text", "class"], ["opinion"], "mood"),
        ("text,label\ntext,label\n", ["text", "class"], ["text"], "label"),
        ("0,1\n", ["text", "class"], ["0"], "1"),
        ("sentiment,text\n", ["class", "text"], ["text"], "sentiment"),
        ("opinion,mood,id\n", ["text", "class", "count"], ["opinion"], "mood"),
        ("title,text,label\n", ["text", "more", "class"], ["title", "text"], "label"),
        ("subject,body,label\n", ["text", "more", "class"], ["subject", "body"], "label"),
        ("question,answer,label\n", ["text", "more", "class"], ["question", "answer"], "label"),
        ("s1,s2,label\n", ["text", "more", "class"], ["s1", "s2"], "label"),
        ("text,label_id\n", ["text", "number"], ["text"], "label_id"),
        ("text,category,code\n", ["text", "class", "number"], ["text"], "category"),
        ("", ["code", "text", "class"], ["1"], "2"),
        ("", ["class", "text"], ["1"], "0"),
        ("", ["number", "text", "more"], ["1", "2"], "0"),
    ],
)
def test_one_reading(table, top, kinds, texts, label):
    found = table(top, *kinds)
    assert (Columns.choose(found, (), None), len(found.rows)) == (Columns(texts, label), len(TEXTS))
    assert len(find_labels(found, label, print)) == 2


@pytest.mark.parametrize(
    ("top", "kinds", "message"),
    [
        ("text,explanation,label\n", ["text", "more", "class"], "text, explanation.*--text-columns"),
        ("opinion,language,label\n", ["text", "other classes", "class"], "opinion, language.*--text-columns"),
        ("opinion,mood,language\n", ["text", "class", "other classes"], "mood and language.*--label-column"),
        ("What did you think of it?,Overall mood\n", ["text", "class"], "--header or --no-header"),
        ("post,explanation,label\n", ["text", "more", "class"], "post, explanation.*--text-columns"),
        ("review,rating,category\n", ["text", "stars", "class"], "category and rating.*--label-column"),
        ("English phrase,German phrase\n", ["text", "more"], "--header or --no-header"),
        ("My phrases,\nEnglish phrase,German phrase\n", ["text", "more"], "line 1 looks like a title"),
        ("2019,2020,2021\n", ["count", "number", "stars"], "--header or --no-header"),
        ("text,pos\n", ["text", "class"], "--header or --no-header"),
    ],
)
def test_several_readings_are_refused_with_the_flag(table, top, kinds, message):
    with pytest.raises(InputError, match=message):
        Columns.choose(table(top, *kinds), (), None)


@given(st.lists(st.sampled_from(["NFC", "NFD", "NFKC"]), min_size=4, max_size=4), st.sampled_from(["é", "très 좋다"]))
def test_labels_that_differ_in_unicode_form_are_one(tmp_path, forms, word):
    rows = [f"a b\t{unicodedata.normalize(form, word)}\n" for form in forms]
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(rows) + "c d\tother\n" * 2)
    found = read_table(str(tmp_path / "a.tsv"))
    labels = find_labels(found, "label", print)
    assert (len(labels), len({number_of(row, "label", labels) for row in found.rows[:4]})) == (2, 1)


def test_the_mark_of_a_row_with_no_label_is_no_class(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"a b\t{label}\n" for label in [0, 1, 2, -1] * 2))
    with pytest.raises(InputError, match="line 4: the label -1 marks a row with no label"):
        find_labels(read_table(str(tmp_path / "a.tsv")), "1", print)


@pytest.mark.parametrize(
    ("name", "text", "columns", "first"),
    [
        ("a.txt", "Fine, really.\nDull, long; slow.\n", 1, "Fine, really."),
        ("a.txt", "Well, fine\nOh, dull\n", 1, "Well, fine"),
        ("a.txt", 'Wow\n"Fine", he said, twice\n', 1, "Wow"),
        ("a.csv", 'text\n"Fine, really."\nDull\n', 1, "Fine, really."),
        ("a.json", '["Fine, really.", "Dull"]', 1, "Fine, really."),
        ("a.txt", "It cost $1,200 in all\nAdd 2,000 to it\n", 1, "It cost $1,200 in all"),
        ("a.txt", "很好,真的\n不好,太慢,太长\n", 1, "很好,真的"),
        ("a.txt", "My reviews\n\ntext\nFine, really.\nDull\n", 1, "Fine, really."),
        ("a.txt", "a fine film, pos\na dull one, neg\n", 2, "a fine film"),
        ("a.txt", "a fine film,yes\na dull one,yes\n", 2, "a fine film"),
    ],
)
def test_a_list_of_sentences_is_not_cut_at_its_commas(tmp_path, name, text, columns, first):
    (tmp_path / name).write_text(text)
    found = read_table(str(tmp_path / name), labels=["pos", "neg"])
    assert (len(found.columns), len(found.rows), found.rows[0].cells[found.columns[0]]) == (columns, 2, first)


@pytest.mark.parametrize("line", ["{text}, {mood}", "{number}, {text}"])
def test_lines_with_other_labels_or_ids_are_no_list_of_sentences(tmp_path, line):
    lines = (line.format(text=text, mood=CELLS["class"][number], number=number) for number, text in enumerate(TEXTS))
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read_table(str(tmp_path / "a.txt"), labels=["yes", "no"]).columns == ["0", "1"]


def test_one_word_above_sentences_could_be_a_header(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(["Phrase", *TEXTS]))
    with pytest.raises(InputError, match="'Phrase' could name the column"):
        read_table(str(tmp_path / "a.txt"), labels=[])
    assert len(read_table(str(tmp_path / "a.txt"), header=True, labels=[]).rows) == len(TEXTS)


def test_a_footer_is_no_class(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a b,pos\nc d,neg\n" * 2 + "Exported today,n/a\n")
    with pytest.raises(InputError, match="line 6: the label 'n/a' stands for none"):
        find_labels(read_table(str(tmp_path / "a.csv")), "label", print)
