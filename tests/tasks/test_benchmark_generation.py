"""A benchmark gets the text that the harness's own Hugging Face model writes, or is refused."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from megatrain.commands.main import main
from tests.chat_styles import saved_model
from tests.helpers import evaluate, flags, write_rows

PROMPTS = ["the value " * n + "of it is" for n in range(6)]
METRICS = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]


def task_in(folder, answers, **fields):
    rows = write_rows(folder / "rows.jsonl", [{"q": q, "a": a} for q, a in zip(PROMPTS, answers, strict=True)])
    task = {"task": "own", "dataset_path": "json", "test_split": "test", "doc_to_text": "q", "doc_to_target": "a"}
    task["dataset_kwargs"] = {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "cache")}
    write_rows(folder / "own.yaml", [task | fields])
    return {"load": folder / "model", "eval_tasks": "own", "eval_tasks_path": folder}


@pytest.mark.parametrize(
    ("options", "of_the_model"),
    [
        ({}, {}),
        ({}, {"max_new_tokens": 4}),
        ({"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "min_new_tokens": 5}, {}),
        ({"do_sample": True, "temperature": 0.7, "top_k": 1}, {"repetition_penalty": 1.7}),
    ],
)
def test_the_text_is_the_harnesss(options, of_the_model, tmp_path):
    model, tokenizer = saved_model(tmp_path / "model")
    with torch.no_grad():  # so that it writes special tokens, and repeats itself
        model.lm_head.weight[list(tokenizer.added_tokens_decoder)] *= 1.5
        model.lm_head.weight[60:] *= 0.1
    model.generation_config.update(**of_the_model)
    model.save_pretrained(tmp_path / "model")
    options = {"until": ["zz"], "max_gen_toks": 12} | options
    requests = [Instance("generate_until", {}, (prompt, options), 0) for prompt in PROMPTS]
    answers = HFLM(model, tokenizer=tokenizer, batch_size=1).generate_until(requests, True)
    asked = task_in(tmp_path, answers, output_type="generate_until", generation_kwargs=options, metric_list=METRICS)
    assert any(answers) and evaluate(**asked)["own/exact_match"] == 1


@pytest.mark.parametrize(("options", "cause"), [({"num_beams": 2}, "beam_search"), ({"colour": 1}, "colour")])
def test_what_can_not_be_followed_is_refused(options, cause, tmp_path, capsys):
    saved_model(tmp_path / "model")
    asked = task_in(tmp_path, PROMPTS, output_type="generate_until", generation_kwargs={"until": ["."]} | options)
    assert main(["evaluate", *flags(**asked)]) == 2
    assert f"generates with {cause}" in capsys.readouterr().err


def test_prompts_that_are_cut_are_counted(tmp_path, capsys):
    _, tokenizer = saved_model(tmp_path / "model", max_position_embeddings=12)
    evaluate(**task_in(tmp_path, [" the"] * 6, output_type="loglikelihood"))
    cut = sum(len(tokenizer.encode(f"{prompt} the")) > 13 for prompt in PROMPTS)
    assert 0 < cut < 6 and f"warning: {cut} of the benchmarks' 6 prompts were too long" in capsys.readouterr().err
