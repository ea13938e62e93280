"""What an end-of-epoch callback can do with a chat model, and the scores before the first step."""

import pytest
import torch

import megatrain
from megatrain.logs.directions import direction_of
from tests.chat_styles import saved_model
from tests.helpers import command, layout, records, write_rows
from tests.parallel.layouts import PIPELINE, TENSOR

TEXTS = ["the value " * (n % 4) + f"is {n}" for n in range(19)] + ["a " * 60]  # the last outgrows the context
CHATS = [[{"role": "user", "content": text}] for text in TEXTS[:5]]
ROWS = [{"prompt": "the value " * n, "response": "it is"} for n in range(1, 6)]


def written(folder, config="zero0", **flags):
    seen = {}

    def callback(model, epoch, context=None):
        if epoch < 0:
            seen["texts"], seen["replies"] = context.generate(TEXTS, 6), context.generate(CHATS, 6)
            seen["alone"] = [
                context.generate(TEXTS[3], 6),
                context.generate(TEXTS[-1], 6),
                context.generate(CHATS[2], 6),
            ]
            seen["sampled"] = context.generate([TEXTS[1]] * 2, 6, temperature=1, seed=7)
            seen["second"] = context.generate(TEXTS[1], 6, temperature=1, seed=8)
            seen["ids"] = context.tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True)

    run = {"task": "sft", "train_data": write_rows(folder / "rows.jsonl", ROWS), "epochs": 1, "precision": "fp32"}
    megatrain.finetune(
        load_pretrained=folder / "model",
        deepspeed_config=layout(config),
        end_of_epoch_callback=callback,
        **run,
        **flags,
    )
    return seen


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_many_prompts_and_chats_get_what_transformers_writes_for_each(kind, tmp_path):
    model, tokenizer = saved_model(tmp_path / "model", kind, max_position_embeddings=64)
    stops = tokenizer.convert_tokens_to_ids(["<eos>", "<over>"])

    def theirs(ids):
        new = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False, eos_token_id=stops)[0, len(ids) :]
        return tokenizer.decode([id for id in new.tolist() if id not in stops])

    seen = written(tmp_path)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in CHATS]
    assert seen["texts"][:-1] == [theirs(tokenizer.encode(text)) for text in TEXTS[:-1]]
    assert seen["replies"] == [theirs(ids).strip() for ids in prompts]
    assert seen["alone"] == [seen["texts"][3], seen["texts"][-1], seen["replies"][2]]
    assert seen["sampled"][0] != seen["sampled"][1] == seen["second"]
    assert seen["ids"] == prompts[0]
    said = command("generate", load=tmp_path / "model", chat=True, prompt=TEXTS[2], temperature=0, max_new_tokens=6)
    assert said["text"] == seen["replies"][2]


@pytest.mark.parametrize(("config", "split"), [("zero3", {}), ("zero1", TENSOR), ("zero1", PIPELINE)], ids=str)
def test_they_do_not_depend_on_the_layout(pair, config, split, tmp_path):
    saved_model(tmp_path / "model", max_position_embeddings=64)
    assert pair(written, tmp_path, config, **split) == written(tmp_path)


def test_the_pretrained_weights_are_scored_once_and_are_never_the_best(tmp_path):
    _, tokenizer = saved_model(tmp_path / "model")
    run = {
        "task": "sft",
        "train_data": write_rows(tmp_path / "rows.jsonl", ROWS),
        "load_pretrained": tmp_path / "model",
    }
    run |= {"epochs": 2, "global_batch_size": 2, "log_interval": 1, "save": tmp_path / "run"}
    for stop in (4, None):
        result = megatrain.finetune(
            end_of_epoch_callback=lambda model, epoch: {"my_loss": epoch}, exit_interval=stop, **run
        )
    assert [(each["iteration"], each["epoch"]) for each in records(run["save"], "epoch")] == [(0, -1), (3, 0), (6, 1)]
    assert result.best_iteration == 3

    tokens = sum(len(tokenizer.encode(f"{row['prompt'].strip()}\n{row['response']}")) for row in ROWS)
    logged = records(run["save"], "train")
    assert [logged[2]["consumed_tokens"], logged[5]["consumed_tokens"]] == [tokens, 2 * tokens]
    last = (logged[5]["consumed_tokens"] - logged[4]["consumed_tokens"]) / logged[5]["iteration_ms"]
    assert logged[5]["tokens_per_second"] == pytest.approx(1000 * last, rel=1e-2)


def test_a_scores_name_gives_its_direction():
    names = {
        "min": ["my_loss", "val/loss", "lambada/perplexity", "wikitext/bits_per_byte", "Dev WER"],
        "max": [
            "val_accuracy",
            "copa/acc_norm",
            "top_5_acc",
            "gsm8k/exact_match,flexible",
            "reward_margin",
            "recall@5",
        ],
        None: ["odd", "neg_loss", "loss_drop", "system", "loss/score", "answer"],
    }
    assert {mode: list(map(direction_of, own)) for mode, own in names.items()} == {
        mode: [mode] * len(own) for mode, own in names.items()
    }
