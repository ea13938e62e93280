"""Preference tuning."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import megatrain
from megatrain import InputError
from tests import chat_styles
from tests.comparing import assert_close
from tests.helpers import ROOT, Recorder, evaluate, finetune, records, write_rows
from tests.parallel.layouts import CONTEXT, PIPELINE, TENSOR
from tests.reference import plain_loop

PAIRS = [(f"what is {n}?", f"it is {'the ' * n}value", "no" + " idea" * (n % 3)) for n in range(5)]
RUN = {"task": "dpo", "epochs": 5, "lr": 1e-3, "lr_decay_style": "constant", "dpo_beta": 0.3, "adam_eps": 1e-5}


def message(role, text):
    return {"role": role, "content": text}


def as_chats(prompt, chosen, rejected):
    replies = {"chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}
    return {"prompt": [message("user", prompt)], **replies}


@pytest.fixture
def folder(tmp_path):
    chat_styles.saved_model(tmp_path / "model")
    write_rows(tmp_path / "pairs.jsonl", [as_chats(*pair) for pair in PAIRS])
    write_rows(tmp_path / "valid.jsonl", [as_chats(*pair[::-1]) for pair in PAIRS[:3]])
    return tmp_path


def tuned(folder, config="zero0", **flags):
    return finetune(config, **RUN | {"load_pretrained": folder / "model", "train_data": folder / "pairs.jsonl"} | flags)


def plain_dpo(model, sides):
    """`sides` has the prompt's ids and the whole ids, of each pair's chosen and rejected reply."""

    def scores():
        def score(prompt, whole):
            each = F.cross_entropy(
                model(torch.tensor([whole])).logits[0, :-1], torch.tensor(whole[1:]), reduction="none"
            )
            return -each[len(prompt) - 1 :].sum()

        return torch.stack([score(*chosen) - score(*rejected) for chosen, rejected in sides])

    reference = scores().detach()
    losses, _ = plain_loop(
        list(model.parameters()),
        lambda _: -F.logsigmoid(0.3 * (scores() - reference)).mean(),
        [0] * 5,
        [1e-3] * 5,
        optimizer=partial(torch.optim.AdamW, eps=1e-5),
    )
    return losses


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])  # with dropout, and as its own class
def test_the_loss_is_that_of_a_plain_loop(folder, kind):
    model, tokenizer = chat_styles.saved_model(
        folder / "model", kind, **{"hidden_dropout": 0.2} if kind == "gpt_neox" else {}
    )

    def side(row, name):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        return prompt, tokenizer.apply_chat_template(row["prompt"] + row[name])["input_ids"]

    sides = [[side(as_chats(*pair), name) for name in ("chosen", "rejected")] for pair in PAIRS]
    assert_close(tuned(folder, micro_batch_size=2), plain_dpo(model, sides))


@pytest.mark.parametrize(("space", "joint"), [(" ", ""), ("", "\n")])
def test_texts_are_joined_as_they_are_or_else_by_a_line_feed(folder, space, joint):
    model, tokenizer = chat_styles.saved_model(folder / "model")
    write_rows(folder / "pairs.jsonl", [{"prompt": a, "chosen": space + b, "rejected": space + c} for a, b, c in PAIRS])
    sides = [[([0], tokenizer.encode(f"{a}{joint}{space}{reply}<eos>")) for reply in replies] for a, *replies in PAIRS]
    assert_close(tuned(folder), plain_dpo(model, sides))


def test_each_form_of_a_pair_gives_the_same_loss(folder):
    def whole(prompt, reply):
        return [message("user", prompt), message("assistant", reply)]

    def turn(role, text):
        return {"from": role, "value": text}

    forms = [
        lambda a, b, c: {"conversations": [turn("human", a)], "chosen": turn("gpt", b), "rejected": turn("gpt", c)},
        lambda a, b, c: {"chosen": whole(a, b), "rejected": whole(a, c), "source": "web"},
        lambda a, b, c: {"prompt": a, "chosen": whole(a, b), "rejected": whole(a, c), "messages": whole(a, b)},
        lambda a, b, c: {"messages": [message("user", a)], "chosen_response": b, "rejected_response": c},
    ]
    expected = tuned(folder, epochs=2)
    for form in forms:
        write_rows(folder / "pairs.jsonl", [form(*pair) for pair in PAIRS])
        assert tuned(folder, epochs=2) == expected


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    ("config", "split"), [("zero3", {}), ("zero1", TENSOR), ("zero1", PIPELINE), ("zero2", CONTEXT)], ids=str
)
@pytest.mark.crossing
def test_the_curve_does_not_depend_on_the_layout(folder, pair, config, split, lora_rank):
    run = {"lora_rank": lora_rank, "valid_data": folder / "valid.jsonl", "epochs": 3, "lr": 1e-2}
    assert_close(pair(tuned, folder, config, micro_batch_size=1, **run, **split), tuned(folder, **run))


def test_a_resume_scores_only_new_pairs_and_evaluate_finds_the_reference(folder, capsys):
    whole = tuned(folder, test_data=folder / "valid.jsonl", save=folder / "whole")
    first = tuned(folder, save=folder / "run", exit_interval=2)
    assert "scoring 5 pairs" in capsys.readouterr().out
    (folder / "model").rename(folder / "moved")
    second = tuned(folder, save=folder / "run", exit_interval=4)
    assert "scoring" not in capsys.readouterr().out
    shutil.rmtree(folder / "run/base_weights")
    with pytest.raises(InputError, match=r"needs its reference model: .*model is gone"):
        tuned(folder, save=folder / "run", test_data=folder / "valid.jsonl")
    (folder / "moved").rename(folder / "model")
    assert first + second + tuned(folder, save=folder / "run", test_data=folder / "valid.jsonl") == whole
    assert "scoring 3 pairs" in capsys.readouterr().out

    tests = [records(folder / name, "test")[-1] for name in ("whole", "run")]
    tests.append(evaluate(load=folder / "run", data=folder / "valid.jsonl"))
    for name in ("loss", "reward_accuracy", "reward_margin"):
        assert_close([each[name] for each in tests[1:]], [tests[0][name]] * 2)
    assert records(folder / "run", "train")[-1]["metrics"]["reward_margin"] > 0
    alike = evaluate(load=folder / "run", reference=folder / "run", data=folder / "valid.jsonl")
    assert alike["reward_margin"] == 0


def test_stored_reference_scores_are_read(tmp_path, monkeypatch):
    """The run was stopped at iteration 2, and its reference model is gone."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/reference-scores-1", tmp_path / "runs", symlinks=True))
    megatrain.finetune(config="run.yaml", save="run", callbacks=[recorder := Recorder()])
    assert [step.loss for step in recorder.steps] == pytest.approx([0.695792, 0.683584], abs=1e-5)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (as_chats("a", "b", "b"), "the chosen and rejected replies are the same"),
        (as_chats("a", "b", " "), "the rejected reply is missing"),
        (as_chats("a", "b", "c") | {"chosen": None}, "the chosen reply is missing"),
        (as_chats("a", "b", "c") | {"chosen": [message("user", "b")]}, "the chosen reply is missing from the end"),
        (
            as_chats("a", "b", "c") | {"chosen": [message("user", "d"), message("assistant", "b")]},
            ".* different prompts",
        ),
    ],
)
def test_a_bad_pair_is_named(folder, row, problem):
    write_rows(folder / "pairs.jsonl", [as_chats(*PAIRS[0]), row])
    with pytest.raises(InputError, match=f"pairs.jsonl, line 2: {problem}"):
        tuned(folder)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_is_of_the_whole_reply_also_if_both_begin_alike(folder, is_chat):
    reference, tokenizer = chat_styles.saved_model(folder / "model")
    policy = copy.deepcopy(reference)
    policy.lm_head.weight.data *= 3
    policy.save_pretrained(shutil.copytree(folder / "model", folder / "policy"))
    pair = {"prompt": "what is 5?\n", "chosen": "it is the value", "rejected": "it is no idea"}
    write_rows(folder / "pair.jsonl", [as_chats(*pair.values()) if is_chat else pair])
    files = {"data": folder / "pair.jsonl", "predictions": folder / "rewards.jsonl"}
    evaluate(task="dpo", load=folder / "policy", reference=folder / "model", **files)

    def reward(reply):
        prompt = tokenizer.encode(pair["prompt"])
        whole = [*tokenizer.encode(pair["prompt"] + reply), tokenizer.eos_token_id]
        if is_chat:
            chat = [message("user", pair["prompt"]), message("assistant", reply)]
            prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(chat)["input_ids"]
        ids, first = torch.tensor(whole), len(prompt)
        logits = [model(ids[None]).logits[0, first - 1 : -1] for model in (policy, reference)]
        own, theirs = (F.cross_entropy(each, ids[first:], reduction="sum").item() for each in logits)
        return 0.1 * (theirs - own)

    expected = {f"{name}_reward": reward(pair[name]) for name in ("chosen", "rejected")}
    assert json.loads(files["predictions"].read_text()) == pytest.approx(expected, abs=1e-4)
