"""Every kind of run goes through every command that can consume it, after its sources were changed or removed."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from tests.chat_styles import saved_model
from tests.helpers import command, evaluate, finetune, flags, records, write_rows

TOKENS = torch.arange(3, 12)[None]
ROWS = [{"prompt": f"what is {n}?", "response": "the value " * (1 + n % 2)} for n in range(4)]
PAIRS = [{"prompt": f"what is {n}?", "chosen": "the value", "rejected": "no idea"} for n in range(6)]
SFT = {"task": "sft", "train_data": "rows.jsonl"}
DPO = {"task": "dpo", "train_data": "pairs.jsonl"}
FROM_MODEL, FROM_RUN = {"load_pretrained": "sources/model"}, {"load_pretrained": "sources/run"}
KINDS = {
    "lora": SFT | FROM_MODEL | {"lora_rank": 2, "bitwise": True},
    "lora of a run": SFT | FROM_RUN | {"lora_rank": 2},
    "lora of an adapter": SFT | {"load_pretrained": "sources/adapter", "lora_rank": 2},
    "frozen class of transformers": SFT | {"load_pretrained": "sources/neox", "freeze": "gpt_neox.layers.0"},
    "student": SFT | FROM_MODEL | {"teacher": "sources/run", "chat_template": "sources/model/chat_template.jinja"},
    "dpo": DPO | FROM_RUN,
    "lora dpo": DPO | FROM_MODEL | {"lora_rank": 2, "tokenizer": "sources/model"},
}
RUN = {"global_batch_size": 2, "epochs": 2, "log_interval": 1}


def rewrite(sources):
    """Change a few inner values of each file of weights, in place."""
    for path in sources.rglob("*.safetensors"):
        with path.open("r+b") as file:
            header = 8 + int.from_bytes(file.read(8), "little")
            file.seek(header + (path.stat().st_size - header) // 8 * 4)
            file.write(torch.full((4,), 3.0).numpy().tobytes())


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    model, _ = saved_model(folder / "sources/model")
    saved_model(folder / "sources/neox", "gpt_neox")
    config = peft.LoraConfig(init_lora_weights=False, base_model_name_or_path="model", task_type="CAUSAL_LM")
    peft.get_peft_model(model, config).save_pretrained(folder / "sources/adapter")
    path = folder / "sources/adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "model"}))
    for name, rows in {"rows": ROWS, "pairs": PAIRS[:4], "new": PAIRS[4:]}.items():
        write_rows(folder / f"{name}.jsonl", rows)
    paths = {"load_pretrained": folder / "sources/model", "train_data": folder / "rows.jsonl"}
    finetune(**SFT | paths, save=folder / "sources/run")
    return folder


@pytest.fixture
def sources(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "lab", symlinks=True))
    return Path("sources")


@torch.no_grad()
def logits_of(model):
    output = model(TOKENS)
    return getattr(output, "logits", output)


def results_of(run, kind):
    """What the commands that only read a run make of it."""
    data = "new.jsonl" if kind["task"] == "dpo" else "rows.jsonl"
    scoring = {} if kind["task"] == "dpo" else {"generated_rows": 0}
    return {
        "evaluate": evaluate(load=run, data=data, **scoring)["loss"],
        "generate": command("generate", load=run, prompt="what", max_new_tokens=4)["text"],
        "load_model": logits_of(megatrain.load_model(run)).tolist(),
    }


@pytest.mark.crossing
@pytest.mark.parametrize("spoil", [rewrite, shutil.rmtree])
@pytest.mark.parametrize("name", KINDS)
def test_a_run_outlives_its_sources(name, spoil, sources):
    kind = KINDS[name] | RUN
    whole = finetune(**kind, save="whole")
    expected = results_of("whole", kind)
    first = finetune(**kind, save="run", exit_interval=2)
    spoil(sources)
    if name == "student" and spoil is rewrite:  # it has no more use for its starting weights, so these are a mistake
        with pytest.raises(InputError, match="now holds other weights than those that"):
            finetune(**kind, save="run")
        kind["load_pretrained"] = None

    branch = finetune(**kind | {"load_pretrained": None}, load="run", save="branch")
    assert first + finetune(**kind, save="run") == first + branch == whole
    shutil.rmtree("whole")
    assert results_of("run", kind) == expected
    assert command("logs", "run")["summary"]["iteration"] == 4
    assert all(entry["whole"] for entry in command("checkpoints", "run")["checkpoints"])
    assert command("plan", save="run", train_data=kind["train_data"])["iterations"] == 4
    if kind.get("bitwise"):
        assert command("replay", "run", from_iteration=0, iteration=2)["passed"]
    assert len(finetune(**SFT, load_pretrained="run")) == 1

    command("export", load="run", output="export")
    if "lora_rank" in kind:
        command("export", load="run", output="adapter", adapter=True)
    shutil.rmtree("run")
    assert results_of("branch", kind) == expected
    served = [transformers.AutoModelForCausalLM.from_pretrained("export")]
    if "lora_rank" in kind:
        served += [peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), megatrain.load_model("adapter")]
    for model in served:
        torch.testing.assert_close(logits_of(model), torch.tensor(expected["load_model"]), atol=1e-4, rtol=0)


def test_without_its_copy_a_run_takes_only_an_unchanged_original(sources):
    finetune(**KINDS["lora"], save="run", keep_sources=False)
    assert not Path("run/base_weights").exists()
    megatrain.load_model("run")
    rewrite(sources)
    with pytest.raises(InputError, match=r"its run has no base_weights, and .*model now holds other weights"):
        megatrain.load_model("run")


def test_a_damaged_copy_is_noticed_and_made_again(sources):
    kind = KINDS["student"] | RUN
    whole = finetune(**kind)
    first = finetune(**kind, save="run", exit_interval=2)
    rewrite(Path("run/teacher_weights"))
    assert main(["checkpoints", "run"]) == 1
    second = finetune(**kind, save="run", exit_interval=3)
    shutil.rmtree(sources / "run")
    assert first + second + finetune(**kind, save="run") == whole
    rewrite(Path("run/teacher_weights"))
    with pytest.raises(InputError, match=r"needs its teacher: .* does not match its checksum.* is gone"):
        finetune(**kind | {"epochs": 3}, save="run")


def test_a_copy_takes_no_more_room_than_a_model_in_16_bits(tmp_path, corpus):
    model, _ = saved_model(tmp_path / "model", tie_word_embeddings=True)
    model.bfloat16().save_pretrained(tmp_path / "model")
    finetune(load_pretrained=tmp_path / "model", train_data=corpus, lora_rank=2, save=tmp_path / "run")
    (copy,) = map(safetensors.torch.load_file, (tmp_path / "run/base_weights").glob("*.safetensors"))
    assert sum(each.nbytes for each in copy.values()) == sum(each.nbytes for each in model.parameters())


def test_an_adapter_notices_that_the_base_which_it_names_has_changed(sources):
    finetune(**KINDS["lora"], save="run")
    assert command("export", load="run", output="adapter", adapter=True)["base"] == str((sources / "model").resolve())
    rewrite(sources)
    with pytest.raises(InputError, match="is an adapter for other weights than"):
        megatrain.load_model("adapter")


@pytest.mark.parametrize("place", [0.3, -1, -40])
def test_damaged_reference_scores_are_computed_again(place, sources, capsys):
    kind = KINDS["dpo"] | RUN
    whole = finetune(**kind)
    first = finetune(**kind, save="run", exit_interval=2)
    path = Path("run/reference_scores.safetensors")
    content = bytearray(path.read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    scores = header + json.loads(content[8:header])["scores"]["data_offsets"][0]
    content[scores + 3 if place > 0 else place] ^= 1
    path.write_bytes(content)
    shutil.rmtree(sources)
    assert first + finetune(**kind, save="run") == pytest.approx(whole, abs=1e-5)
    assert "reference_scores.safetensors, which is damaged" in capsys.readouterr().out


def test_the_ranks_divide_the_copy(sources, pair):
    kind = {name: str(Path(value).resolve()) if Path(str(value)).exists() else value for name, value in SFT.items()}
    kind |= {"load_pretrained": str((sources / "model").resolve()), "lora_rank": 2} | RUN
    whole = finetune(**kind)
    run = Path("run").resolve()
    first = pair(finetune, "zero3", **kind, save=run, exit_interval=2)
    assert len(list(run.glob("base_weights/*.safetensors"))) == 2
    shutil.rmtree(sources)
    assert first + finetune(**kind, save=run) == pytest.approx(whole, abs=1e-5)
    assert records(run, "resume")


def test_a_copy_is_no_run_to_resume(sources, capsys):
    finetune(**KINDS["lora"], save="run")
    assert main(["finetune", *flags(**SFT, load="run/base_weights")]) == 2
    assert "holds weights and no run" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_lora_runs_over_a_classifier_resume_and_export(kind, files, corpus, tmp_path):
    saved_model(tmp_path / "model", kind, tie_word_embeddings=True)
    rows = {"task": "classify", "train_data": files["valid_data"]}
    finetune(**rows, load_pretrained=tmp_path / "model", save=tmp_path / "classifier")
    over = {"load_pretrained": tmp_path / "classifier", "lora_rank": 2}

    text = over | {"train_data": corpus, "seq_length": 15, "epochs": None, "train_iters": 2}
    first = finetune(**text, save=tmp_path / "writer", exit_interval=1)
    assert first + finetune(**text, save=tmp_path / "writer") == finetune(**text)

    finetune(**rows, **over, save=tmp_path / "run")
    command("export", load=tmp_path / "run", output=tmp_path / "adapter", adapter=True)
    scores = [evaluate(load=tmp_path / name, task="classify", data=files["test_data"]) for name in ("run", "adapter")]
    assert scores[1]["loss"] == pytest.approx(scores[0]["loss"], abs=1e-4)
