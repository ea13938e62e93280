import pytest

from megatrain import InputError
from megatrain.data.folders import find_files
from megatrain.data.listing import alphabetical_order
from megatrain.recipes.audio.clips import find_clips
from tests.helpers import train, write_documents


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("text")
    return root


def found_in(root):
    return [str(file.relative_to(root)) for file in find_files([root])]


def test_every_text_file_is_read_once_whatever_its_name(tmp_path):
    texts = ["a/z.jsonl.xz", "b.txt", "book.txt.1", "the-turing-test.md", "wiki_00"]
    corpus = folder_of(tmp_path / "corpus", *texts, ".git/c.txt", "d.PNG", "out.bin", "out.tokenizer.json")
    (corpus / "linked").symlink_to(folder_of(tmp_path / "elsewhere", "more"))
    (corpus / "0-again").symlink_to(corpus / "a")
    (corpus / "a/loop").symlink_to(corpus)
    assert found_in(corpus) == sorted([*texts, "linked/more"])


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        (["wiki.train.raw"], ["wiki.valid.raw", "wiki.test.raw"]),
        (["data/train-00000-of-00001.parquet"], ["data/validation-00000-of-00001.parquet"]),
        (["c4-train.00001.json.gz"], ["c4-validation.00001.json.gz"]),
        (["Train/a.txt", "Train/the_test.txt"], ["Test/a.txt", "dev/b.txt"]),
        (["TrainData.txt", "trainset.txt"], ["TestData.txt", "testset.txt"]),
        (["train.txt"], ["wiki_test.txt", "evaluation.txt", "devtest.txt"]),
        (["test/a.txt", "test/b.txt"], []),
        (["data/my books-00000-of-00001.txt"], []),
        (["data/web-00000-of-00001.jsonl"], []),
        (["a.txt", "train/b.txt"], ["test.txt"]),
        (["sst2_train.jsonl"], ["sst2_dev.jsonl", "sst2_test.jsonl", "other.jsonl"]),
        (["Train.jsonl"], ["Test.jsonl", "holdout.jsonl"]),
    ],
)
def test_held_out_splits_are_left_out_and_named(tmp_path, capsys, kept, held_out):
    assert found_in(folder_of(tmp_path, *kept, *held_out)) == kept
    said = capsys.readouterr().err
    assert all(name in said for name in held_out)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["corpus.txt", "test.txt"], r"named as held out \(test.txt\)"),
        (["corpus.txt", "corpus_test.txt"], r"named as held out \(corpus_test.txt\)"),
        (["valid.txt", "test.txt"], "named as held out"),
        (["a.txt", "index.csv"], r"holds tables \(index.csv\)"),
        (["all.jsonl", "all_test.jsonl"], r"no training split, but test \(of no split: all.jsonl\)"),
        (["train.jsonl", "train_dev.jsonl"], "train_dev.jsonl in both its train and its validation split"),
        (["a.png"], "holds no text"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        found_in(folder_of(tmp_path, *names))


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_shards_need_no_leading_zeros(tmp_path, suffix):
    names = [f"part-{number}{suffix}" for number in (1, 2, 10)]
    folder = folder_of(tmp_path / "run[1]", *names)
    assert found_in(folder) == names
    assert [file.name for file in find_files([f"{tmp_path}/*/part-*"])] == names
    with alphabetical_order():
        assert found_in(folder) == [file.name for file in find_files([f"{tmp_path}/*/part-*"])] == sorted(names)


def test_a_glob_keeps_held_out_shards_apart_whatever_else_it_matches(tmp_path, capsys):
    folder_of(tmp_path, "NOTES.md", "eval.py", "test.jsonl", "train.jsonl")
    assert [file.name for file in find_files([f"{tmp_path}/*"])] == ["NOTES.md", "eval.py", "train.jsonl"]
    assert "which are read: eval.py" in capsys.readouterr().err


def test_a_folder_of_clips_has_all_its_formats_and_none_of_its_test_split(tmp_path):
    folder_of(tmp_path, "train/a.wav", "train/b.mp3", "test/c.wav")
    assert [clip.path.name for clip in find_clips(str(tmp_path))] == ["a.wav", "b.mp3"]


def test_a_run_that_read_shard_10_before_shard_2_resumes_in_that_order(tmp_path):
    (tmp_path / "shards").mkdir()
    for number in (2, 10):
        write_documents(tmp_path / f"shards/part-{number}.jsonl", [f"the cat sat on {number} mats"] * 9)
    run = {"split": "1,0,0", "train_iters": 4}
    with alphabetical_order():
        whole = train(tmp_path / "shards", **run).losses
        first = train(tmp_path / "shards", **run, save=tmp_path / "run", exit_interval=2).losses
    assert first + train(tmp_path / "shards", **run, save=tmp_path / "run").losses == whole
    assert train(tmp_path / "shards", **run).losses != whole
