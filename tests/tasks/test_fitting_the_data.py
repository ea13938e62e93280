"""The length and the vocabulary fit the data, and no text is lost on its way to the model."""

import json

import pytest
import torch
import transformers

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.settings import TokenizerSettings
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer
from megatrain.data.tables.framing import Frame, Windows
from megatrain.data.tokenizers.kinds import CharTokenizer, HuggingFaceTokenizer, stored_tokenizer
from megatrain.data.tokenizers.loading import open_tokenizer
from tests import chat_styles
from tests.helpers import command, evaluate, finetune, flags, stored_tensors, train, write_documents, write_rows

SMALL = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "engine": "ddp"}


def settings_of(run):
    return json.loads((run / "config.json").read_text())["settings"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def public_model(folder, missing_rows=0, context=2048, stops=None):
    tokenizer = chat_styles.theirs("bytes")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) - missing_rows, max_position_embeddings=context, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.eos_token_id = stops or tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(("size", "length"), [(20, 128), (200, 256)])
def test_a_new_model_is_as_long_as_its_rows_also_after_a_resume(tmp_path, size, length):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "q" * size, "response": word} for word in ["a", "b c"]])
    run = {"task": "sft", "train_data": data, "valid_data": data, "global_batch_size": 1, "epochs": 2, **SMALL}
    parts = [finetune(**run, save=tmp_path / "run", exit_interval=stop) for stop in (1, 9)]
    assert parts[0] + parts[1] == finetune(**run)
    assert [settings_of(tmp_path / "run")[name] for name in ["seq_length", "max_position_embeddings"]] == [length] * 2


def test_a_pretrained_model_reads_rows_up_to_its_context(tmp_path):
    model, tokenizer = public_model(tmp_path / "model")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "q" * 1100, "response": "r"}])
    ids = torch.tensor([tokenizer.encode("q" * 1100 + "\nr<eos>")])
    expected = model(ids, labels=ids.where(torch.arange(ids.shape[1]) > 1101, -100)).loss.item()
    run = {"task": "sft", "load_pretrained": tmp_path / "model", "train_data": data, "engine": "ddp"}
    assert finetune(**run, global_batch_size=None, save=tmp_path / "run") == pytest.approx([expected], abs=1e-4)
    sizes = [settings_of(tmp_path / "run")[f"{kind}_batch_size"] for kind in ["global", "micro"]]
    assert sizes == [8, 4 if torch.cuda.is_available() else 1]
    assert evaluate(load=tmp_path / "model", task="sft", data=data)["loss"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match=r"the longest has 1,104; .* raise --seq-length"):
        finetune(**run, seq_length=1024)


def test_a_long_response_takes_no_room_from_another_rows_prompt(tmp_path):
    model, tokenizer = public_model(tmp_path / "model", context=64)
    rows = [{"prompt": "the cat sat " * 4, "response": "r"}, {"prompt": "q", "response": "r" * 55}]
    data, output = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out.jsonl"
    evaluate(load=tmp_path / "model", task="sft", data=data, predictions=output)
    prompt = tokenizer.encode(rows[0]["prompt"].strip() + "\n")
    new = model.generate(torch.tensor([prompt]), max_length=64)[0, len(prompt) :].tolist()
    expected = chat_styles.ours("bytes").decode_after(prompt, new).strip()
    assert lines_of(output)[0]["prediction"] == expected != ""


@pytest.mark.parametrize("keywords", [{}, {"lora_rank": 2}])
def test_a_char_model_gains_the_characters_of_its_finetuning_data(base, tmp_path, keywords):
    rows = [{"text": f"the cat {stars}", "label": int(stars > 3)} for stars in [1, 2, 4, 5]]
    data, run = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "run"
    finetune(task="classify", load_pretrained=base, train_data=data, test_data=data, lr=1e-9, save=run, **keywords)
    assert len({row["probability"] for row in lines_of(run / "test_predictions.jsonl")}) == 4
    old, new = (stored_tokenizer(folder) for folder in (base / "global_step2", run / "global_step1"))
    assert new.pieces()[: old.vocab_size] == old.pieces() and set("1245") <= set(new.added)
    before = stored_tensors(base / "global_step2")["weights/embedding.tokens.weight"]
    torch.testing.assert_close(megatrain.load_model(run).embedding.tokens.weight[: old.vocab_size], before)
    assert as_transformers_tokenizer(new).encode("the 5") == new.encode("the 5").tolist()


def test_a_glm_keeps_its_markers_after_the_new_characters(corpus, tmp_path):
    train(corpus, model="glm", train_iters=1, save=tmp_path / "base")
    other = write_documents(tmp_path / "other.jsonl", ["the 7 cats sat"] * 30)
    train(other, model="glm", train_iters=1, lr=1e-9, load_pretrained=tmp_path / "base", save=tmp_path / "run")
    before, after = (megatrain.load_model(tmp_path / name).embedding.tokens.weight for name in ["base", "run"])
    torch.testing.assert_close(torch.cat([after[:-6], after[-5:]]), before)


def test_a_character_that_can_not_be_added_is_refused(base, tmp_path, capsys):
    passages = write_documents(tmp_path / "b.jsonl", ["the cat", "the 7"])
    assert main(["evaluate", *flags(load=base, task="lambada", data=passages)]) == 2
    assert "line 2: the model's tokenizer has no token for the character '7'" in capsys.readouterr().err
    exported = HuggingFaceTokenizer(as_transformers_tokenizer(CharTokenizer("ab")).backend_tokenizer, 2)
    with pytest.raises(InputError, match="no token for the character '7'"):
        exported.encode("a7b")


def test_a_tokenizer_may_be_larger_than_the_embedding_until_the_data_uses_that(tmp_path):
    model, tokenizer = public_model(tmp_path / "model", missing_rows=1)
    run = {"task": "sft", "load_pretrained": tmp_path / "model", "engine": "ddp"}
    plain, extra = (
        write_rows(tmp_path / f"{number}.jsonl", [{"prompt": prompt, "response": "r"}])
        for number, prompt in enumerate(["q", "<assistant>"])
    )
    ids = torch.tensor([tokenizer.encode("q\nr<eos>")])
    expected = model(ids, labels=ids.where(torch.arange(5) > 2, -100)).loss.item()
    assert finetune(train_data=plain, **run) == pytest.approx([expected], abs=1e-4)
    with pytest.raises(InputError, match=f"line 1: '<assistant>' is the token .* --vocab-size {len(tokenizer)}"):
        finetune(train_data=extra, **run)
    assert finetune(train_data=plain, vocab_size=len(tokenizer), **run) == pytest.approx([expected], abs=0.01)


def test_generation_has_one_start_token_and_the_models_own_stops(tmp_path):
    model, tokenizer = public_model(tmp_path / "model")
    ids = tokenizer.encode("the")
    new = model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist()
    public_model(tmp_path / "model", stops=[tokenizer.eos_token_id, new[5]])
    for prompt in ["the", "<bos>the"]:
        written = command("generate", load=tmp_path / "model", prompt=prompt, temperature=0)
        assert written["tokens"] == new.index(new[5])
        assert written["completion"] == chat_styles.ours("bytes").decode_after(ids, new[: new.index(new[5])])
    command("export", load=tmp_path / "model", output=tmp_path / "exported")
    assert open_tokenizer(TokenizerSettings(str(tmp_path / "exported")), str).stops == [tokenizer.eos_token_id, new[5]]


def test_every_window_and_every_text_to_classify_has_the_start_token(tmp_path):
    tokenizer = chat_styles.ours("bytes")
    tokens = torch.tensor([*tokenizer.opening, *range(20)]).numpy()
    windows = Windows(tokens, Frame(tokenizer, 8, None, True), 4)
    assert {window["tokens"][0] for window in windows} == set(tokenizer.opening)
    assert [label for window in windows for label in window["labels"] if label >= 0] == list(range(20))

    public_model(tmp_path / "model")
    data = write_rows(tmp_path / "a.jsonl", [{"text": "a cat", "label": 0}, {"text": "a dog", "label": 1}])
    run = {"train_data": data, "test_data": data, "save": tmp_path / "run", "engine": "ddp"}
    finetune(task="classify", load_pretrained=tmp_path / "model", **run)
    ids = torch.tensor([chat_styles.theirs("bytes").encode("a cat<eos>")])
    expected = megatrain.load_model(tmp_path / "run")(ids).softmax(-1).max().item()
    assert lines_of(tmp_path / "run/test_predictions.jsonl")[0]["probability"] == pytest.approx(expected, abs=1e-5)
    command("export", load=tmp_path / "run", output=tmp_path / "exported")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported").encode("a cat") == ids[0].tolist()
