"""Special tokens and chat templates for every tokenizer, and their rows in a pretrained model."""

import peft
import pytest
import torch
import transformers

import megatrain
from megatrain import InputError
from megatrain.checkpoint.reader import Checkpoint
from megatrain.commands.main import main
from megatrain.config.settings import TokenizerSettings
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tokenizers.adding import with_chat_tokens
from megatrain.data.tokenizers.loading import open_tokenizer
from megatrain.distributed.ranks import Ranks
from tests import chat_styles
from tests.helpers import command, finetune, stored_tensors, train, write_rows
from tests.parallel.layouts import TENSOR

CHAT = [{"role": "user", "content": "the <|im_end|> cat"}, {"role": "assistant", "content": "a dog"}]
MARKS = ["<|im_start|>", "<|im_end|>"]
TOKENS = torch.arange(12)[None]


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 8)


def tokenizer_of(run):
    return Checkpoint(run / (run / "latest").read_text().strip(), Ranks()).tokenizer()


def pieces(corpus, folder, *reserved, model_type="bpe"):
    flags = ["--special-tokens", *reserved] if reserved else []
    size = 275 if model_type == "unigram" else 290
    command("train-tokenizer", *flags, input=corpus, output=folder / "t.model", vocab_size=size, model_type=model_type)
    return folder / "t.model"


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_reserved_token_is_one_id_and_keeps_it_in_a_chat(corpus, tmp_path, model_type):
    file = pieces(corpus, tmp_path, *MARKS, model_type=model_type)
    plain = open_tokenizer(TokenizerSettings(str(file)), str)
    chatting = with_chat_tokens(plain, TokenizerSettings(chat_template="chatml"))
    assert plain.encode("".join(MARKS)).tolist() == [2, 3] and chatting.vocab_size == plain.vocab_size
    text = "<|im_start|>the cat \u00e9\n  sat<|im_end|>"
    assert chatting.encode(text).tolist() == plain.encode(text).tolist()


@pytest.mark.parametrize("tokens", [(), ("<|end|>",)])
def test_an_end_of_turn_of_several_tokens_gets_a_warning(tmp_path, tokens):
    (file := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}")
    settings = TokenizerSettings(chat_template=str(file), special_tokens=tokens)
    tokenizer = with_chat_tokens(open_tokenizer(TokenizerSettings("byte"), str), settings)
    assert ("add --special-tokens '<|end|>'" in Transcriber(tokenizer).chat_style) == (not tokens)


@pytest.mark.parametrize("kind", ["char", "byte", "pieces", "reserved"])
def test_any_tokenizer_takes_chats_and_exports(corpus, chats, tmp_path, kind):
    name = kind if kind in ("char", "byte") else pieces(corpus, tmp_path, *MARKS * (kind == "reserved"))
    train(corpus, save=tmp_path / "base", tokenizer=name, model="llama", max_position_embeddings=64, train_iters=2)
    run = {"task": "sft", "train_data": chats, "load_pretrained": tmp_path / "base", "chat_template": "chatml"}
    for _ in range(2):  # and so it resumes with the same flags
        finetune(save=tmp_path / "chat", tokenizer=name, epochs=2, exit_interval=1, **run)
    (row,) = command("samples", tmp_path / "chat", iteration=1)["samples"][0]["sequences"]
    tokenizer = tokenizer_of(tmp_path / "chat")
    (end,) = tokenizer.encode("<|im_end|>")
    assert [span["tokens"].count(end) for span in row][:2] == [1, 1]  # and so not where the user spells it
    assert row[1]["learnt"] and row[1]["text"] == "a dog<|im_end|>"

    command("export", load=tmp_path / "chat", output=tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert theirs.apply_chat_template(CHAT)["input_ids"] == tokenizer.apply_chat_template(CHAT)
    assert end in transformers.GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id


@pytest.mark.parametrize(
    ("ranks", "model", "more"),
    [
        (1, {}, {}),
        (2, {"model": "llama"}, TENSOR),
        (1, {"model": "llama", "vocab_size": 300}, {"lora_rank": 2}),  # with spare rows
    ],
    ids=["tied", "untied and split", "lora"],
)
def test_adding_tokens_leaves_the_old_tokens_logits(corpus, tmp_path, on, ranks, model, more):
    train(corpus, save=tmp_path / "base", tokenizer="byte", train_iters=3, **model)
    run = {"load_pretrained": tmp_path / "base", "train_data": corpus, "special_tokens": ["<a>", "<b>"], "lr": 0}
    on(ranks)(finetune, save=tmp_path / "new", **run, **more)
    before, after = (megatrain.load_model(tmp_path / name)(TOKENS) for name in ("base", "new"))
    assert after.shape[-1] == max(259, before.shape[-1])
    torch.testing.assert_close(after[..., :257], before[..., :257], atol=1e-6, rtol=0)
    assert (after[..., 257:259] < before[..., :257].amax(-1, keepdim=True)).all()
    assert tokenizer_of(tmp_path / "new").encode("<b>a").tolist() == [258, ord("a")]
    assert "weights/head.weight" in stored_tensors(next((tmp_path / "new").glob("global_step*"))) or not model


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_an_adapter_carries_its_new_tokens(chats, tmp_path, family):
    chat_styles.saved_model(tmp_path / "base", family)
    run = {"task": "sft", "train_data": chats, "load_pretrained": tmp_path / "base", "lora_rank": 2}
    finetune(save=tmp_path / "run", special_tokens=["<tool>"], **run)
    ours = megatrain.load_model(tmp_path / "run")(TOKENS)
    ours = getattr(ours, "logits", ours)
    assert ours.shape[-1] == tokenizer_of(tmp_path / "run").vocab_size
    command("export", load=tmp_path / "run", adapter=True, output=tmp_path / "adapter")
    command("export", load=tmp_path / "run", output=tmp_path / "whole")
    for kind, name in [(peft.AutoPeftModelForCausalLM, "adapter"), (transformers.AutoModelForCausalLM, "whole")]:
        torch.testing.assert_close(kind.from_pretrained(tmp_path / name)(TOKENS).logits, ours, atol=1e-4, rtol=0)
    again = megatrain.load_model(tmp_path / "adapter")(TOKENS)
    torch.testing.assert_close(getattr(again, "logits", again), ours, atol=1e-4, rtol=0)


def test_only_a_new_run_adds_tokens(corpus, tmp_path, capsys):
    train(corpus, save=tmp_path, exit_interval=2)
    with pytest.raises(InputError, match="has no row for '<a>'"):
        train(corpus, save=tmp_path, special_tokens=["<a>"])
    assert main(["generate", "--load", str(tmp_path), "--prompt", "a", "--chat-template", "chatml"]) == 2
    assert "has no row for" in capsys.readouterr().err
    for token, message in [("a", "in ordinary text"), ("the", "in ordinary text"), ("<a>,<b>", "not commas")]:
        with pytest.raises(InputError, match=message):
            train(corpus, special_tokens=[token])
