"""Models like BERT and T5, and labels that are numbers."""

import json
from functools import partial

import pytest
import scipy.stats
import tokenizers
import torch
import transformers

import megatrain
from megatrain import InputError
from tests.comparing import assert_close
from tests.helpers import command, evaluate, finetune, records, write_rows
from tests.reference import plain_loop

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "The", "cat", "dog", "sat", "ran", "!"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 20, "initializer_range": 0.3, "pad_token_id": 0}
STILL = {"intermediate_size": 21, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": STILL,
    "roberta": STILL | {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 21, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
}
PAIRS = [("The cat sat", "a cat"), ("the dog ran ran !", "The dog sat"), ("a dog", "the cat ran"), ("cat " * 30, "dog")]
RUN = {"epochs": 3, "lr_decay_style": "constant", "adam_eps": 1e-5, "micro_batch_size": 2}


def saved_encoder(folder, kind="bert", head=transformers.AutoModelForMaskedLM, **changes):
    torch.manual_seed(0)
    model = head.from_config(transformers.AutoConfig.for_model(kind, **SIZES | ENCODERS[kind] | changes)).eval()
    model.save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}, do_lower_case=False)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def plain_steps(model, loss):
    return plain_loop(
        list(model.parameters()), lambda _: loss(), [0] * 3, [0.01] * 3, optimizer=partial(torch.optim.AdamW, eps=1e-5)
    )[0]


def predictions(run, data, file):
    evaluate(load=run, data=data, predictions=file)
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("labels", [[0, 1, 1, 0], [0.5, 2.25, -1.0, 3.0]], ids=["classes", "numbers"])
def test_a_classifier_trains_as_in_transformers(labels, tmp_path, pair):
    names = {"id2label": {0: "0", 1: "1"}} if isinstance(labels[0], int) else {"num_labels": 1}
    model, tokenizer = saved_encoder(tmp_path / "model", head=transformers.AutoModelForSequenceClassification, **names)
    rows = [{"premise": a, "hypothesis": b, "label": label} for (a, b), label in zip(PAIRS, labels, strict=True)]
    inputs = tokenizer(
        *map(list, zip(*PAIRS, strict=True)), padding=True, truncation=True, max_length=20, return_tensors="pt"
    )
    run = RUN | {
        "task": "classify",
        "load_pretrained": tmp_path / "model",
        "train_data": write_rows(tmp_path / "a.jsonl", rows),
    }
    expected = plain_steps(model, lambda: model(**inputs, labels=torch.tensor(labels)).loss)
    assert_close(finetune(**run), expected)
    assert_close(pair(finetune, "zero3", checkpoint_activations=True, **run), expected)


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_new_head_is_trained_and_its_export_predicts_the_same_in_a_pipeline(kind, tmp_path):
    saved_encoder(tmp_path / "model", kind)
    rows = [{"premise": a, "hypothesis": b, "label": "xyz"[n % 3]} for n, (a, b) in enumerate(PAIRS)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = {"task": "classify", "train_data": data, "valid_data": data, "save": tmp_path / "run", "lora_rank": 2}
    finetune(load_pretrained=tmp_path / "model", **run)
    command("export", load=tmp_path / "run", output=tmp_path / "out")
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    theirs = classify([{"text": a, "text_pair": b} for a, b in PAIRS], truncation=True)
    for source in ("run", "out"):
        ours = predictions(tmp_path / source, data, tmp_path / f"{source}.jsonl")
        assert [each["prediction"] for each in ours] == [each["label"] for each in theirs]
        assert_close([each["probability"] for each in ours], [each["score"] for each in theirs])


def test_multiple_choice_trains_and_exports_as_in_transformers(tmp_path):
    model, tokenizer = saved_encoder(tmp_path / "model", head=transformers.AutoModelForMultipleChoice)
    choices = ["a cat", "The dog sat", "ran"]
    rows = [{"question": a, "choices": choices[: 2 + n % 2], "label": n % 2} for n, (a, _) in enumerate(PAIRS[:3])]

    def loss(model=model):
        total = 0
        for row in rows:
            inputs = tokenizer(
                [row["question"]] * len(row["choices"]), row["choices"], padding=True, return_tensors="pt"
            )
            total += model(
                **{name: each[None] for name, each in inputs.items()}, labels=torch.tensor([row["label"]])
            ).loss
        return total / len(rows)

    run = RUN | {"task": "multiple-choice", "train_data": write_rows(tmp_path / "rows.jsonl", rows)}
    assert_close(finetune(load_pretrained=tmp_path / "model", save=tmp_path / "run", **run), plain_steps(model, loss))
    command("export", load=tmp_path / "run", output=tmp_path / "out")
    exported = transformers.AutoModelForMultipleChoice.from_pretrained(tmp_path / "out")
    assert_close([evaluate(load=tmp_path / "run", data=run["train_data"])["loss"]], [loss(exported).item()])


def test_a_decoder_predicts_numbers_with_their_correlations(base, tmp_path):
    (data := tmp_path / "rows.csv").write_text("text;score\na cat;0,5\nthe dog;2,25\nsat on a mat;2,25\nran;-1\n")
    finetune(task="classify", load_pretrained=base, train_data=data, test_data=data, save=tmp_path / "run", epochs=3)
    rows = predictions(tmp_path / "run", data, tmp_path / "out.jsonl")
    predicted, true = ([row[name] for row in rows] for name in ("prediction", "label"))
    (scores,) = records(tmp_path / "run", "test")
    assert true == [0.5, 2.25, 2.25, -1]
    expected = [scipy.stats.pearsonr(predicted, true)[0], scipy.stats.spearmanr(predicted, true)[0]]
    assert_close([scores["pearson"], scores["spearman"]], expected)
    finetune(task="classify", load_pretrained=base, train_data=data, regression=False, save=tmp_path / "classes")
    assert len(megatrain.load_model(tmp_path / "classes").labels) == 3


def saved_t5(folder):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A [SEP]", special_tokens=[("[SEP]", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]", pad_token="[PAD]")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 21, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(WORDS), eos_token_id=3, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_t5_trains_writes_and_exports_as_in_transformers(tmp_path, pair):
    model, tokenizer = saved_t5(tmp_path / "model")
    prompts, responses = map(list, zip(*PAIRS, strict=True))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": a, "response": b} for a, b in PAIRS])
    inputs, labels = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (prompts, responses))
    labels = labels["input_ids"].where(labels["attention_mask"].bool(), -100)
    run = RUN | {"task": "sft", "load_pretrained": tmp_path / "model", "train_data": data}
    expected = plain_steps(model, lambda: model(**inputs, labels=labels).loss)
    assert_close(pair(finetune, "zero3", test_data=data, save=tmp_path / "run", **run), expected)

    command("export", load=tmp_path / "run", output=tmp_path / "out")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    written = [
        tokenizer.decode(row[1:]).partition("[SEP]")[0].strip() for row in exported.generate(**inputs, max_new_tokens=5)
    ]
    ours = [
        json.loads(line)["prediction"] for line in (tmp_path / "run/test_predictions.jsonl").read_text().splitlines()
    ]
    assert (ours, any(ours)) == (written, True)
    assert (
        command("generate", load=tmp_path / "run", prompt=prompts[1], temperature=0, max_new_tokens=5)["text"]
        == ours[1]
    )

    finetune(lora_rank=2, save=tmp_path / "lora", **run | {"epochs": 1})
    changed = megatrain.load_model(tmp_path / "lora").decoder.block[1].layer[1].EncDecAttention.q.weight
    assert not torch.equal(changed, saved_t5(tmp_path / "model")[0].decoder.block[1].layer[1].EncDecAttention.q.weight)


def test_a_task_for_another_kind_of_model_is_refused(tmp_path, files, corpus):
    saved_encoder(tmp_path / "bert"), saved_t5(tmp_path / "t5")
    with pytest.raises(
        InputError, match=r"bert is an encoder, and lm needs .*; use --task classify or multiple-choice"
    ):
        finetune(load_pretrained=tmp_path / "bert", train_data=corpus)
    with pytest.raises(InputError, match=r"t5 is an encoder-decoder, and classify needs .*; use --task sft"):
        finetune(task="classify", load_pretrained=tmp_path / "t5", **files)


def test_a_row_of_totals_is_no_example_of_a_regression(tmp_path):
    (data := tmp_path / "scores.csv").write_text("text,score\nthe value,4.5\na name,0.25\nTotal,4.75\n")
    with pytest.raises(InputError, match="line 4 looks like a row of totals"):
        megatrain.finetune(task="classify", preset="tiny", train_data=data)
