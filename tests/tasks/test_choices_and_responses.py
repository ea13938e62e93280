"""multiple-choice, sft, and `evaluate`, against plain calls of a `transformers` model."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.sliding_perplexity import perplexity
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.settings import TableSettings
from megatrain.convert.importing import open_hugging_face
from megatrain.data.tables.framing import Frame, Windows
from megatrain.data.tables.table import read_table
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.monitor.scores import text_scores
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.multiple_choice.config import ChoiceSettings
from megatrain.tasks.multiple_choice.task import MultipleChoice
from tests.convert.test_huggingface import CONFIGS, OTHERS, saved_with_tokenizer
from tests.helpers import evaluate, finetune, flags, records, write_rows

FRAME = Frame(ByteTokenizer(), 64, None, True)
QUESTIONS = [
    {"question": "Which barks?", "choices": ["a cat", "a dog", "a tree"], "label": 1},
    {"question": "Which purrs, when it is stroked?", "choices": ["cats", "dogs"], "label": 0},
    {"question": "Pick", "choices": ["x", "y", "z"], "label": 2},
]
PAIRS = [{"prompt": "Say " + word, "response": word} for word in ["a", "cat", "two dogs", "no", "the tree"]]


@pytest.fixture(scope="module", params=["llama3", "gpt_neox"])
def public(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    return folder, saved_with_tokenizer({**CONFIGS, **OTHERS}[request.param](), folder)


@torch.no_grad()
def log_probability(model, context, ids):
    tokens = torch.tensor([[*context.encode(), *ids]])
    return model(tokens).logits[0, -len(ids) - 1 : -1].log_softmax(-1)[range(len(ids)), list(ids)].sum().item()


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_choices_are_scored_by_their_likelihood_and_learned_on_any_layout(public, tmp_path, pair):
    (folder, model), data = public, write_rows(tmp_path / "rows.jsonl", QUESTIONS)
    scores = [
        torch.tensor([log_probability(model, row["question"], f" {text}".encode()) for text in row["choices"]])
        for row in QUESTIONS
    ]
    loss = -sum(own.log_softmax(0)[row["label"]].item() for own, row in zip(scores, QUESTIONS, strict=True)) / 3
    assert pair(evaluate, load=folder, data=data, task="multiple-choice")["loss"] == pytest.approx(loss, abs=1e-4)

    run = {"load_pretrained": folder, "task": "multiple-choice", "train_data": data, "valid_data": data, "epochs": 4}
    alone = finetune(**run, save=tmp_path / "run", test_data=data)
    assert alone[-1] < alone[0] == pytest.approx(loss, abs=1e-4)
    assert pair(finetune, "zero3", micro_batch_size=1, **run) == pytest.approx(alone, abs=1e-3)
    assert [row["label"] for row in lines_of(tmp_path / "run/test_predictions.jsonl")] == [1, 0, 2]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,Question,A,B,C,answer\n1,why,no,yes,,B\n2,how,so,no,up,c\n"),
        ("a.csv", "question,choice1,choice2,choice3,label\nwhy,no,yes,,2\nhow,so,no,up,3\n"),
        ("a.tsv", "why\tyes\tno\t\t0\nhow\tso\tno\tup\t2\n"),
        (
            "a.json",
            '[{"q": "why", "options": ["no", "yes"], "answer": "Yes"}, '
            '{"q": "how", "options": {"text": ["so", "no", "up"]}, "answer": "up"}]',
        ),
    ],
)
def test_questions_read_the_same_in_any_shape(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    table = read_table(str(tmp_path / name))
    rows = MultipleChoice(TaskInputs(table, TableSettings(), ChoiceSettings(), FRAME, print)).read(table, True)
    right = [row["sequences"][row["label"]] for row in rows]
    assert [bytes([*one["tokens"], one["labels"][-1]]) for one in right] == [b"why yes", b"how up"]
    assert [len(row["sequences"]) for row in rows] == [2, 3]


def test_sft_has_loss_on_the_response_alone_and_writes_what_transformers_does(public, tmp_path, pair):
    (folder, model), data = public, write_rows(tmp_path / "rows.jsonl", PAIRS)
    answers = [[*row["response"].encode(), 256] for row in PAIRS]
    total = sum(log_probability(model, row["prompt"] + "\n", ids) for row, ids in zip(PAIRS, answers, strict=True))
    run = {"load": folder, "data": data, "task": "sft", "micro_batch_size": 2, "predictions": tmp_path / "out.jsonl"}
    assert pair(evaluate, **run)["loss"] == pytest.approx(-total / sum(map(len, answers)), abs=1e-4)
    tokenizer = open_hugging_face(str(folder), "--load").tokenizer()
    for row, ours in zip(PAIRS, lines_of(tmp_path / "out.jsonl"), strict=True):
        prompt = torch.tensor([list(f"{row['prompt']}\n".encode())])
        theirs = model.generate(prompt, max_new_tokens=9, eos_token_id=256)[0, prompt.shape[1] :].tolist()
        assert ours == {
            "prediction": tokenizer.decode_after(prompt[0].tolist(), theirs).strip(),
            "label": row["response"],
        }


@pytest.mark.slow
def test_sft_learns_its_responses_under_zero3_on_uneven_ranks(public, tmp_path, pair):
    data = write_rows(tmp_path / "rows.jsonl", PAIRS)
    unanswered = write_rows(tmp_path / "test.jsonl", [{"prompt": "Say cat"}])
    files = {"train_data": data, "valid_data": data, "test_data": unanswered, "save": tmp_path / "run"}
    run = {"epochs": 90, "eval_epoch": 45, "save_epoch": 90, "lr": 0.03, "global_batch_size": 6}
    pair(finetune, "zero3", load_pretrained=public[0], task="sft", **files, **run)
    scores = records(tmp_path / "run", "epoch")[-1]["scores"]
    assert (scores["exact_match"], scores["rougeL"], scores["rouge2"]) == (1, 1, 0.4)
    assert lines_of(tmp_path / "run/test_predictions.jsonl") == [{"prediction": "cat"}]


def test_text_scores_by_hand():
    scores = text_scores(["the cat sat on a mat", "Yes  sir", ""], ["The cat is on the mat.", "Yes sir", "no"])
    assert scores == pytest.approx({"exact_match": 1 / 3, "rouge1": 5 / 9, "rouge2": 0.4, "rougeL": 5 / 9})
    assert text_scores(["b a"], ["a b"])["rougeL"] == 0.5


def test_perplexity_and_lambada_match_plain_loops(public, tmp_path, pair):
    folder, model = public
    (text := tmp_path / "text.txt").write_text("The cat sat on the mat, and the dog ran under a tree.\n" * 3)
    expected, count = perplexity(str(folder), str(text), 32, 20)
    scores = pair(evaluate, load=folder, data=text, seq_length=32, stride=20, micro_batch_size=3)
    assert (scores["perplexity"], scores["total"]) == (pytest.approx(expected, rel=1e-4), count)

    passages = write_rows(tmp_path / "lambada.jsonl", [{"text": "He saw\nthe big dog"}, {"text": "a b"}])
    total = log_probability(model, "He saw\nthe big", b" dog") + log_probability(model, "a", b" b")
    expected = {"accuracy": 0, "perplexity": math.exp(-total / 2), "total": 2}
    assert evaluate(load=folder, data=passages, task="lambada") == pytest.approx(expected, rel=1e-3)


@given(st.integers(2, 50), st.integers(2, 12), st.integers(1, 12))
def test_windows_score_each_token_once(size, length, stride):
    windows = Windows(torch.arange(size).numpy(), Frame(ByteTokenizer(), length, None, True), min(stride, length))
    assert [label for window in windows for label in window["labels"] if label >= 0] == list(range(1, size))
    assert max(len(window["tokens"]) for window in windows) <= length


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("multiple-choice", [QUESTIONS[0], QUESTIONS[1] | {"label": 3}], "line 2: the label '3' is none of the 2"),
        ("multiple-choice", [QUESTIONS[0], QUESTIONS[1] | {"choices": ["a"]}], "line 2: there are fewer than two"),
        ("multiple-choice", PAIRS, "line 1: no choices among the columns prompt, response"),
        ("sft", [PAIRS[0], {"prompt": "a"}], "line 2: response is missing"),
        ("sft", [{"text": "a"}], "line 1: no prompt among"),
        ("sft", [{"messages": [{"role": "user", "content": "a"}]}], "line 1: no message is the assistant's"),
        ("sft", [{"messages": ["a"]}], "line 1: messages must list messages"),
    ],
)
def test_bad_rows_are_named(task, rows, message, tmp_path):
    with pytest.raises(InputError, match=f"rows.jsonl, {message}"):
        finetune(task=task, train_data=write_rows(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "classify"}, "is not a classifier"),
        ({"task": "lambda"}, "did you mean lambada?"),
        ({"stride": 99}, "would pass over text"),
        ({"pattern": "x"}, "has no effect on the perplexity task"),
    ],
)
def test_evaluate_refuses(keywords, message, base, corpus, capsys):
    assert main(["evaluate", *flags(load=base, data=corpus, **keywords)]) == 2
    assert message in capsys.readouterr().err
