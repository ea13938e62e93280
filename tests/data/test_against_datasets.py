"""`datasets` writes a data set with drawn features and layout. megatrain reads what it reads, or names a cause."""

import io
import re
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import datasets
import yaml
from datasets import ClassLabel, Dataset, DatasetDict, Features, Json, LargeList, List, Value
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.chats.serialised import with_chats
from megatrain.data.folders import find_files
from megatrain.data.tables.table import read_table
from tests.helpers import write_rows

USES = {"train": "training", "validation": "validation", "test": "test"}
TEXTS = st.text("ab '\"\\\n,é{}[]", max_size=6).map("a{}".format)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=2),
    max_leaves=4,
)
FEATURES = st.recursive(
    st.sampled_from([Value("string"), Value("large_string"), Value("int32"), Value("float64"), Value("bool"), Json()])
    | st.permutations(["no", "yes", "1", "0"]).map(lambda names: ClassLabel(names=names)),
    lambda inner: inner.map(List) | inner.map(LargeList) | st.dictionaries(st.sampled_from("pq"), inner, min_size=1),
    max_leaves=3,
)


def values(feature):
    if isinstance(feature, dict):
        return st.fixed_dictionaries({key: st.none() | values(each) for key, each in feature.items()})
    if isinstance(feature, List | LargeList):
        return st.lists(values(feature.feature), max_size=2)
    if isinstance(feature, Value):
        return {"int32": st.integers(-9, 9), "float64": st.just(0.25), "bool": st.booleans()}.get(feature.dtype, TEXTS)
    return st.integers(-1, 3) if isinstance(feature, ClassLabel) else JSON


def meaning(value, feature):
    """The library's value with each class by its name, and without the nulls of structs."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {key: meaning(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(feature, List | LargeList):
        return [meaning(item, feature.feature) for item in value]
    if isinstance(feature, ClassLabel):
        return feature.int2str(value) if value >= 0 else None
    return value


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@settings(max_examples=30)
@given(st.data(), st.dictionaries(st.sampled_from("abc"), FEATURES, min_size=1), st.sampled_from(["saved", "parquet"]))
def test_features_are_decoded_as_the_library_does(data, columns, form):
    features = Features(columns)
    rows = data.draw(st.lists(st.fixed_dictionaries({name: values(columns[name]) for name in columns}), min_size=2))
    written = Dataset.from_list(rows, features)
    with tempfile.TemporaryDirectory() as folder:
        if form == "saved":
            DatasetDict(train=written).save_to_disk(folder, num_shards={"train": 2})
            theirs = datasets.load_from_disk(folder)["train"]
        else:
            written.to_parquet(f"{folder}/train.parquet")
            theirs = Dataset.from_parquet(f"{folder}/train.parquet", cache_dir=f"{folder}/.cache")
        expected = [{name: meaning(row[name], theirs.features[name]) for name in row} for row in theirs]
        assert [row.cells for row in read_table(folder).rows] == expected


WORDS = st.sampled_from(["train", "train", "training", "dev", "val", "validation", "test", "eval", "web", "pretrain"])
NAMES = st.builds(
    "{}{}{}{}{}".format,
    st.sampled_from(["", "", "data/", "en/", "train/", "test/", "my_dev/", "__old__/"]),
    st.sampled_from(["", "", "c4-", "toy_", "2"]),
    WORDS,
    st.sampled_from(["", "", "-00000-of-00001", ".0", "_sft", "_test", "s"]),
    st.sampled_from([".jsonl"] * 5 + [".json", ".csv"]),
)
PATTERNS = st.sampled_from(["*", "**", "**/*train*", "data/*", "./*.jsonl", "en/**", "**/*[._]0.*", "*test*"])
CARDS = (
    st.none()
    | st.just({"task_categories": ["other"]})
    | st.builds(
        lambda entry: {"configs": [{"config_name": "only", **entry}]},
        st.fixed_dictionaries(
            {},
            optional={
                "data_dir": st.sampled_from(["en", "data/"]),
                "data_files": PATTERNS
                | st.dictionaries(st.sampled_from(list(USES)), PATTERNS, min_size=1).map(
                    lambda splits: [{"split": split, "path": path} for split, path in splits.items()]
                ),
            },
        ),
    )
)


@settings(max_examples=50)
@given(st.lists(NAMES, min_size=1, max_size=5, unique=True), CARDS)
@example(["dev/a.jsonl", "dev/a.csv"], {"configs": [{"config_name": "only"}]})
def test_splits_have_the_files_that_the_library_gives_them(names, card):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "set")
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_rows(folder / name, [{"text": name}])
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n" if card else "A data set.")
        try:
            builder = datasets.load_dataset_builder(str(folder), cache_dir=temporary)
        except (ValueError, FileNotFoundError):
            return  # it has no result to compare with
        theirs = {str(split): set(map(Path, files)) for split, files in builder.config.data_files.items()}
        for split in theirs.keys() & USES.keys():
            try:
                with redirect_stderr(io.StringIO()) as said:
                    ours = find_files([folder if card else f"{folder}#"], USES[split])
            except InputError as error:
                assert re.search("in both its|which its card names", str(error))
                continue
            assert set(ours) == theirs[split]
            if left_out := {folder / name for name in names}.difference(*theirs.values()):
                assert any(str(file.relative_to(folder)) in said.getvalue() for file in left_out)


CALLS = st.lists(st.dictionaries(st.sampled_from("xy"), TEXTS, min_size=1), min_size=1, max_size=2).map(
    lambda each: [{"function": {"name": "f", "arguments": arguments}} for arguments in each]
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "content": TEXTS}, optional={"tool_calls": CALLS}
)


@settings(max_examples=25)
@given(
    st.lists(st.fixed_dictionaries({"messages": st.lists(MESSAGES, min_size=1, max_size=3)}), min_size=1, max_size=3),
    st.sampled_from([None, Features(messages=List(Json())), Features(messages=Json())]),
    st.sampled_from([",", "\t"]),
    st.booleans(),
)
def test_chats_come_back_from_csv(rows, features, delimiter, by_pandas):
    import pandas

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/chats.{'csv' if delimiter == ',' else 'tsv'}"
        (pandas.DataFrame(rows) if by_pandas else Dataset.from_list(rows, features)).to_csv(
            path, sep=delimiter, index=False
        )
        assert [without_nulls(row.cells) for row in with_chats(read_table(path, labels=[])).rows] == rows
