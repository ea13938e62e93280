import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatrain
from megatrain import InputError
from megatrain.config.glm_markers import Markers, markers_of
from megatrain.config.settings import InfillingSettings
from megatrain.data.collate import pack, pack_labelled
from megatrain.data.tables.framing import Encoder, Frame, Pattern
from megatrain.data.text.infilling import SpanMasker, blank_out
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.models.generation import Sampler, fill
from megatrain.models.transformer import Transformer
from megatrain.tasks.glm import Infilling
from tests.helpers import command, evaluate, finetune, records, settings_of, train, write_documents, write_rows

MARKERS = Markers(*b"MNGSE")
GLM = {"model": "glm", "task_mask": True, "gap_sentence_prob": 0.2}


def ids(text):
    return np.array(list(text.encode()))


def letters(values):
    return "".join(chr(id) if id >= 0 else "-" for id in values)


def random_glm(**keywords):
    torch.manual_seed(0)
    model = Transformer(settings_of(model="glm", num_layers=2, hidden_size=16, vocab_size=128, **keywords).model)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


def test_the_worked_example():
    sequence = blank_out(ids("abcdef"), [(4, 6), (2, 3)], MARKERS.short, MARKERS)
    assert (letters(sequence["tokens"]), letters(sequence["labels"])) == ("abMdMSefSc", "-----efEcE")
    assert sequence["positions"].tolist() == [0, 1, 2, 3, 4, 4, 4, 4, 2, 2]
    assert sequence["spans"].tolist() == [0, 0, 0, 0, 0, 1, 2, 3, 1, 2]


@given(st.text("ab .", min_size=1, max_size=90), st.integers(0, 999))
def test_the_pieces_restore_the_text_and_cover_their_share(text, seed):
    blanker = SpanMasker(InfillingSettings(0.4, 0.3), MARKERS, ByteTokenizer())
    sequence = blanker(ids(text), random.Random(seed))
    parts, pieces = list(letters(sequence["tokens"][sequence["spans"] == 0])), []
    for place in {*sequence["positions"][sequence["spans"] > 0]}:
        kind = parts[place]
        parts[place] = letters(sequence["labels"][(sequence["positions"] == place) & (sequence["spans"] > 0)])[:-1]
        pieces.append(parts[place])
        assert kind == "M" or parts[place].endswith("." * (kind == "N")) or place == len(parts) - 1
    assert "".join(parts) == text
    assert sum(map(len, pieces)) >= len(text) * (0.5 if kind == "G" else 0.15)


def test_short_spans_follow_the_poisson_law_and_never_touch():
    spans = sorted(SpanMasker(InfillingSettings(), MARKERS, None).short_spans(30_000, random.Random(0)))
    assert np.mean([stop - start for start, stop in spans]) == pytest.approx(3 / (1 - np.exp(-3)), abs=0.1)
    assert all(first[1] < second[0] for first, second in pairwise(spans))


def test_the_text_sees_all_of_itself_and_no_piece_and_a_piece_sees_no_later_token():
    batch, _ = pack([blank_out(ids("abcdef"), [(4, 6), (2, 3)], MARKERS.short, MARKERS)])
    model = random_glm()
    for place in range(10):
        other = batch["tokens"].clone()
        other[0, place] = 9
        moved = (model(**batch) != model(**batch | {"tokens": other}))[0].any(-1)
        assert moved.tolist() == [place < 5 or position >= place for position in range(10)]


def test_packed_samples_lose_as_much_as_each_alone():
    blanker, model = SpanMasker(InfillingSettings(), MARKERS, None), random_glm()
    sequences = [blanker(ids("the cat sat on the mat"[:size]), random.Random(size)) for size in (22, 5, 9, 3)]
    alone = sum(model(**pack_labelled([sequence])) for sequence in sequences)
    torch.testing.assert_close(model(**pack_labelled(sequences)), alone)


def test_filling_with_a_cache_takes_the_likeliest_tokens_of_a_whole_pass():
    model = random_glm(task_mask=True)
    markers = markers_of(model.settings)
    first, second = fill(model, [1, markers.short, 2, 3, markers.short, 4], Sampler(0), 0, 128, most=4)
    text = np.array([1, *first, 2, 3, *second, 4])
    spans = [(1, 1 + len(first)), (3 + len(first), len(text) - 1)]
    batch = pack_labelled([blank_out(text, spans, markers.short, markers)])
    labels = batch.pop("labels")
    best = model(**batch)[:, :128].argmax(-1)
    assert first and torch.equal(best[labels != markers.end], labels[labels != markers.end])


def test_a_memory_reaches_back_its_length_passes_no_gradient_and_ignores_padding():
    model, task = random_glm(), Infilling(mem_length=4)
    model.blocks = model.blocks[:1]

    def segments(first):
        return [blank_out(ids(text), [(0, 1)], MARKERS.short, MARKERS) for text in (first, "xyz")]

    def loss_of_the_second(*firsts):
        samples = [[one | {"labels": one["labels"] * 0 - 100}, two] for one, two in map(segments, firsts)]
        return task.phases(model)[0].losses(model, task.collate(samples))["lm"].total

    loss = loss_of_the_second("abcdef")  # the memory holds "efSa"
    assert loss_of_the_second("aqqqef") == loss != loss_of_the_second("abcdqf")
    torch.testing.assert_close(loss_of_the_second("abcdef", "a"), loss + loss_of_the_second("a"))
    model.head.weight = torch.nn.Parameter(model.head.weight.detach())
    loss_of_the_second("abcdef").backward()
    assert model.embedding.tokens.weight.grad[list(b"ey")].any(-1).tolist() == [False, True]


@pytest.mark.parametrize("extra", [{}, {"mem_length": 6, "segment_length": 4, "checkpoint_activations": True}])
@pytest.mark.slow
def test_the_curve_is_the_same_on_any_layout_and_through_a_resume(extra, corpus, pair, tmp_path):
    run = GLM | extra | {"train_iters": 6, "eval_iters": 9}
    whole = train(corpus, **run)
    first = pair(train, corpus, "zero3", save=tmp_path, exit_interval=3, **run)
    second = pair(train, corpus, "zero3", save=tmp_path, **run | {"micro_batch_size": 4})
    assert first.losses + second.losses + second.validations == pytest.approx(
        whole.losses + whole.validations, abs=1e-5
    )


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    text = write_documents(folder / "text.jsonl", ["the cat sat on a dog!"] * 60)
    sizes = {"hidden_size": 48, "seq_length": 22, "max_position_embeddings": 30, "micro_batch_size": 8}
    steps = {"train_iters": 250, "lr_decay_iters": 250, "lr": 0.005, "log_interval": 250, "split": "1"}
    train(text, save=folder / "run", model="glm", bert_prob=0.8, **sizes, **steps)
    return folder / "run"


@pytest.mark.slow
def test_generate_fills_a_mask(glm):
    result = command("generate", load=glm, prompt="the cat [MASK] on a dog!", temperature=0)
    assert result["text"] == f"the cat{result['completion']} on a dog!"
    assert 0 < result["tokens"] < 10


@pytest.mark.slow
def test_cloze_with_infilling_mixed_in_learns_on_any_layout(glm, files, pair, tmp_path):
    cloze = {"task": "classify", "pattern": "{text} [MASK]!", "label_words": ["dogs=dog", "cats=c"], "seq_length": 30}
    run = {"load_pretrained": glm, "block_lm_ratio": 0.5, "lr": 0.003, **cloze, **files}
    mixed = finetune(**run, micro_batch_size=8)
    assert pair(finetune, "zero3", **run, micro_batch_size=2) == pytest.approx(mixed, abs=1e-3)
    plain, double = (finetune(**run | {"block_lm_ratio": ratio}, exit_interval=1)[0] for ratio in (0, 1))
    assert plain < mixed[0] == pytest.approx((plain + double) / 2, abs=1e-5)
    finetune(**run, epochs=8, save=tmp_path)
    assert evaluate(load=tmp_path, data=files["test_data"])["accuracy"] == records(tmp_path, "test")[0]["accuracy"] == 1


@pytest.mark.slow
def test_a_glm_learns_to_respond_and_to_classify_with_a_head(glm, files, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a cat", "response": "sat"}, {"prompt": "dog", "response": "on a"}]
    )
    finetune(load_pretrained=glm, task="sft", train_data=data, epochs=40, lr=0.003, save=tmp_path / "a", save_epoch=40)
    assert evaluate(load=tmp_path / "a", data=data)["exact_match"] == 1
    finetune(load_pretrained=glm, task="classify", epochs=12, lr=0.003, seq_length=30, save=tmp_path / "b", **files)
    assert records(tmp_path / "b", "test")[0]["accuracy"] == 1


def test_a_pattern_keeps_its_words_and_cuts_the_longer_text():
    frame = Frame(ByteTokenizer(), 20, MARKERS, True)
    encode = Encoder(frame, "a row")
    pattern = Pattern("{text}? [MASK], {text2}", 2, frame)
    _, no = pattern.fillers(["{text2} is very long", "so"], ["yes", "no"], encode, "")
    assert (letters(no["tokens"]), letters(no["labels"]).lstrip("-")) == ("{text2} is ?M, soS n", " no")
    assert encode.needed == len("{text2} is very long? yes, so")
    with pytest.raises(InputError, match="two answers are the same"):
        pattern.fillers(["a", "b"], ["a long answer that is right", "a long answer that is wrong"], encode, "")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mem_length": 4}, "is for a GLM"),
        ({"model": "glm", "block_lm_ratio": 1}, "classify with a --pattern"),
        ({"model": "glm", "bert_prob": 0.9, "gap_sentence_prob": 0.2}, "add up to more than 1"),
        ({"pattern": "{text} [MASK]"}, "a different word for each label"),
        ({"pattern": "[MASK]", "label_words": ["cats=a", "dogs=b"]}, r"must hold each of \{text\} and"),
        ({"pattern": "[MASK] {text}", "label_words": ["cats=a", "dogs=b"]}, "only a GLM reads what follows"),
        ({"pattern": "{text} [MASK]", "label_words": ["cats=a", "cows=b"]}, r"train.tsv, line \d+: the label 'dogs'"),
    ],
)
def test_what_cannot_work_is_refused(keywords, message, files):
    with pytest.raises(InputError, match=message):
        megatrain.finetune(task="classify", **files, **keywords)


def test_a_classifier_does_not_see_its_padding(files):
    run = {"task": "classify", "model": "glm", "num_layers": 1, "hidden_size": 16, "train_data": files["train_data"]}
    one, four = (finetune(micro_batch_size=size, adam_eps=1e-5, **run) for size in (1, 4))
    assert one == pytest.approx(four, abs=1e-5)
