"""Data sets of Hugging Face, and globs. The hub itself is played by a server on loopback."""

import json
import re
import socket
import threading

import datasets
import flask
import huggingface_hub
import pytest
from werkzeug.serving import make_server

from megatrain import InputError
from megatrain.config.settings import TextSettings
from megatrain.data.folders import find_files
from megatrain.data.hub_objects import saved_folder
from megatrain.data.tables.table import read_table
from megatrain.data.text.documents import read_passages
from tests.helpers import TINY, finetune, record, train, write_rows

CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/learn-*}
  - {split: dev, path: [small/b.jsonl]}
- config_name: large
  data_dir: large
---
A card.
"""
FILES = ["small/learn-0.jsonl", "small/learn-1.jsonl", "small/b.jsonl", "large/train.jsonl", "large/test.jsonl"]


@pytest.fixture
def texts(corpus):
    return datasets.Dataset.from_list([json.loads(line) for line in corpus.read_text().splitlines()])


@pytest.fixture
def repository(tmp_path):
    for name in FILES:
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / "repo" / name, [{"text": name, "label": 1}])
    (tmp_path / "repo" / "README.md").write_text(CARD)
    (tmp_path / "repo" / "repo.py").write_text("raise SystemExit")
    return tmp_path / "repo"


@pytest.fixture
def hub(repository, monkeypatch):
    """The part of the hub's API that its file system uses, for the data set org/repo."""
    app = flask.Flask("hub")

    def described(path):
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": str(path.relative_to(repository)), "size": path.stat().st_size, "oid": path.name}

    def tree(inner=""):
        is_deep = flask.request.args.get("recursive", "").lower() == "true"
        if not (repository / inner).is_dir():
            return "", 404, {"X-Error-Code": "EntryNotFound"}
        return [described(path) for path in sorted((repository / inner).glob("**/*" if is_deep else "*"))]

    def paths_info():
        asked = flask.request.form.getlist("paths") or flask.request.get_json()["paths"]
        return [described(repository / name) for name in asked if (repository / name).exists()]

    api = "/api/datasets/org/repo"
    for rule in (api, f"{api}/revision/main"):
        app.add_url_rule(rule, rule, lambda: {"id": "org/repo", "sha": "0" * 40})
    for rule in (f"{api}/tree/main", f"{api}/tree/main/<path:inner>"):
        app.add_url_rule(rule, rule, tree)
    app.add_url_rule(f"{api}/paths-info/main", None, paths_info, methods=["POST"])
    app.add_url_rule(
        "/datasets/org/repo/resolve/main/<path:name>", "file", lambda name: flask.send_file(repository / name)
    )
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    constants, endpoint = huggingface_hub.constants, f"http://127.0.0.1:{server.port}"
    files_at = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files_at)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    yield "hf://datasets/org/repo"
    huggingface_hub.HfFileSystem.clear_instance_cache()
    server.shutdown()


def test_every_form_of_one_text_gives_the_same_losses(corpus, texts, tmp_path):
    for number in range(20):
        texts.shard(20, number).to_parquet(tmp_path / "shards" / f"train-{number:05d}-of-00020.parquet")
    datasets.DatasetDict(train=texts, test=texts.select([0])).save_to_disk(tmp_path / "saved", num_shards={"train": 3})
    expected = train(corpus, train_iters=2).losses
    for name in ["shards", "shards/*.parquet", "saved", "saved/train"]:
        assert train(tmp_path / name, train_iters=2).losses == expected
    assert record(train_data=texts, **TINY | {"train_iters": 2}).losses == expected


@pytest.mark.parametrize("place", ["repository", "hub"])
def test_a_repository_gives_its_configuration_and_split(place, request):
    name = request.getfixturevalue(place)

    def texts_of(choice, use="training"):
        return [row.cells["text"] for row in read_table(f"{name}{choice}", use=use).rows]

    assert texts_of("#small") == FILES[:2]
    assert texts_of("#small", "validation") == texts_of("#small:dev") == FILES[2:3]
    assert (texts_of("#large"), texts_of("#large", "test")) == (FILES[3:4], FILES[4:])
    with pytest.raises(InputError, match="has the configurations small, large; choose one"):
        texts_of("")
    with pytest.raises(InputError, match="has no test split, but train, dev"):
        texts_of("#small", "test")


def test_a_data_set_with_only_a_script_is_refused(tmp_path):
    (tmp_path / "README.md").write_text("---\ntask_categories: [other]\n---\n")
    (tmp_path / "loader.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="runs no data set's script"):
        find_files([tmp_path])


def test_a_dataset_dict_finetunes_as_its_files_do(files, tmp_path):
    splits = {"train": "train_data", "validation": "valid_data"}
    tables = {split: [row.cells for row in read_table(str(files[flag])).rows] for split, flag in splits.items()}
    whole = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in tables.items()})
    whole.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    run = {"task": "classify", "num_layers": 1, "hidden_size": 16}
    expected = finetune(train_data=files["train_data"], valid_data=files["valid_data"], **run)
    assert finetune(train_data=tmp_path / "saved", **run) == expected
    assert finetune(train_data=whole, **run) == expected
    assert finetune(train_data=whole["train"], valid_data=whole["validation"], **run) == expected


def test_shards_with_other_columns_are_refused(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "a", "label": 1}])
    write_rows(tmp_path / "b.jsonl", [{"text": "b", "class": 1}])
    with pytest.raises(InputError, match=r"b\.jsonl has the columns text, class"):
        read_table(f"{tmp_path}/*.jsonl")


def test_a_glob_chooses_source_code(tmp_path):
    for name in ["a.py", "tests/test_a.py", "tests/data.bin", ".git/hook.py", "b.c"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x = 1\n")
    assert find_files([f"{tmp_path}/**/*.py"]) == [tmp_path / "a.py", tmp_path / "tests/test_a.py"]
    with pytest.raises(InputError, match="no file matches"):
        find_files([f"{tmp_path}/*.rs"])


def test_no_shard_is_mixed_in_or_lost_in_silence(repository, capsys):
    assert find_files([f"{repository}/large/*.jsonl"]) == [repository / "large/train.jsonl"]
    assert "test.jsonl" in capsys.readouterr().err
    for name in FILES[:2]:
        (repository / name).unlink()
    with pytest.raises(InputError, match=r"has no small/learn-\*, which its card names"):
        find_files([f"{repository}#small"])

    (repository / "README.md").write_text("---\ntask_categories: [other]\n---\n")
    assert find_files([repository]) == [repository / "large/train.jsonl"]
    assert re.search("none of its splits are left out: .*small/b.jsonl", capsys.readouterr().err)
    (repository / "large/train.jsonl").unlink()
    with pytest.raises(InputError, match=r"has no training split, but test \(of no split: .*small/b.jsonl\)"):
        find_files([repository])


@pytest.mark.parametrize(
    "entry",
    [
        "data_files: ../secret.jsonl",
        "data_files: {outside}/secret.jsonl",
        "data_files: 'file://{outside}/secret.jsonl'",
        "data_files: 'small/b.jsonl::file'",
        "data_dir: ..",
        "data_dir: {outside}",
    ],
)
def test_a_card_names_no_file_outside_its_folder(repository, entry):
    write_rows(repository.parent / "secret.jsonl", [{"text": "secret"}])
    card = f"---\nconfigs:\n- config_name: default\n  {entry.format(outside=repository.parent)}\n---\n"
    (repository / "README.md").write_text(card)
    with pytest.raises(InputError, match="names files outside its folder"):
        find_files([repository])


def test_a_local_folder_opens_no_connection(repository, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    assert len(read_table(f"{repository}#large").rows) == 1
    assert not attempts


def test_an_object_gives_the_rows_and_columns_that_it_shows(tmp_path):
    whole = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [0, 1] * 3, "hint": list("uvwxyz")})
    for shown in [whole.shuffle(seed=0), whole.select([4, 1]), whole.with_format("numpy", columns=["text", "label"])]:
        assert [row.cells for row in read_table(str(saved_folder(shown, str(tmp_path)))).rows] == list(shown)


def test_a_corpus_in_a_json_feature_is_its_text(tmp_path):
    features = datasets.Features(text=datasets.Json())
    datasets.Dataset.from_dict({"text": ['He said "no".']}, features).to_parquet(tmp_path / "a.parquet")
    assert [each.text for each in read_passages([tmp_path / "a.parquet"], TextSettings())] == ['He said "no".']
