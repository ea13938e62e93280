"""The tasks of lm-evaluation-harness, on a live model."""

import json

import pytest

import megatrain
from megatrain import InputError
from tests.chat_styles import saved_model
from tests.helpers import evaluate, finetune, record, records, write_rows
from tests.parallel.layouts import PIPELINE, TENSOR

ROWS = [{"text": "the value " * n + "of it is", "choices": [" a name", " the", " e"], "label": n % 3} for n in range(7)]
LETTERS = [
    {"name": "length", "filter": [{"function": "regex", "regex_pattern": "([a-m])"}, {"function": "take_first"}]}
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 1,
    },
    "word": {"output_type": "loglikelihood", "doc_to_target": " the value"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{text * 3}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "e",
        "generation_kwargs": {"until": ["ion"], "max_gen_toks": 6},
        "filter_list": LETTERS,
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    saved_model(folder / "model", max_position_embeddings=32)
    files = {"data_files": {"test": str(write_rows(folder / "rows.jsonl", ROWS))}, "cache_dir": str(folder / "cache")}
    for name, own in TASKS.items():
        common = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
            "doc_to_text": "text",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(common | own))
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    model = {"pretrained": str(folder / "model"), "dtype": "float32", "device": "cpu"}
    results = simple_evaluate("hf", model, list(TASKS), task_manager=manager, bootstrap_iters=0)["results"]
    named = ((task, key, value) for task, own in results.items() for key, value in own.items())
    return {
        f"{task}/{key.partition(',')[0]}": value for task, key, value in named if "," in key and "stderr" not in key
    }


def asked(folder):
    return {"eval_tasks": ",".join(TASKS), "eval_tasks_path": folder}


def test_evaluate_gives_the_harnesss_own_figures(folder, theirs):
    assert evaluate(load=folder / "model", **asked(folder)) == pytest.approx(theirs, rel=1e-4)
    assert theirs["write/chrf"] > 0


@pytest.mark.parametrize(
    ("config", "split"),
    [("zero3", {}), ("zero1", TENSOR), pytest.param("zero1", PIPELINE, marks=pytest.mark.slow)],
    ids=str,
)
def test_so_does_a_run_on_any_layout_before_its_first_step(folder, theirs, corpus, pair, config, split, tmp_path):
    run = {
        "load_pretrained": folder / "model",
        "data_path": corpus,
        "split": "8,2,0",
        "seq_length": 8,
        "train_iters": 1,
        "lr_decay_style": "constant",
        "precision": "fp32",
    }
    result = pair(
        record, config, save=tmp_path, validation_metric="word/perplexity", **run, **asked(folder), **split
    ).result
    first, last = records(tmp_path, "validation")
    assert {name: first[name] for name in theirs} == pytest.approx(theirs, rel=1e-4)
    assert (first["iteration"], result.best_iteration) == (0, 1)
    assert result.best_scores["word/perplexity"] == last["word/perplexity"] != first["word/perplexity"]


def test_a_benchmark_alone_selects_the_best_epoch_and_leaves_the_curve_as_it_is(folder, tmp_path):
    run = {"task": "sft", "load_pretrained": folder / "model", "epochs": 3, "lr": 0.1}
    run["train_data"] = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    benchmark = {"eval_tasks": "word", "eval_tasks_path": folder, "eval_tasks_limit": 3}
    result = megatrain.finetune(save=tmp_path / "run", precision="fp32", global_batch_size=8, **run, **benchmark)
    scores = [each["scores"]["word/perplexity"] for each in records(tmp_path / "run", "epoch")[1:]]
    assert result.best_iteration == 1 + scores.index(min(scores))
    assert records(tmp_path / "run", "train")[0]["loss"] == pytest.approx(finetune(**run)[0])


def test_a_task_that_can_not_run_fails_before_training(folder, corpus, tmp_path):
    run = {"load_pretrained": folder / "model", "train_data": corpus, "seq_length": 8, "save": tmp_path / "run"}
    broken = json.loads((folder / "word.yaml").read_text()) | {"doc_to_text": "{{ title }}"}
    (tmp_path / "word.yaml").write_text(json.dumps(broken))
    with pytest.raises(InputError, match=r"--eval-tasks word can't be run: .*title"):
        finetune(eval_tasks="word", eval_tasks_path=tmp_path, **run)
    with pytest.raises(InputError, match="word/f1 is not among the scores returned: word/perplexity, word/acc"):
        finetune(eval_tasks="word", eval_tasks_path=folder, validation_metric="word/f1", **run)
    assert not (tmp_path / "run").exists()
