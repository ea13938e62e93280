"""Learning from a teacher."""

import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatrain import InputError
from tests import chat_styles
from tests.comparing import assert_close
from tests.helpers import finetune, records, train, write_rows
from tests.parallel.layouts import CONTEXT, PIPELINE, TENSOR, numbers
from tests.reference import plain_loop

ROWS = [{"prompt": f"what is {n}?", "response": f"it is {'the ' * n}value"} for n in range(4)]
CAPPED = {"kind": "gemma2", "final_logit_softcapping": 2.0}  # which trains as its own class


@pytest.mark.parametrize(
    ("student", "teacher", "temperature"),
    [({}, {"vocab_size": 520}, 1.0), ({"vocab_size": 520}, CAPPED, 2.0), (CAPPED, {"kind": "gpt2"}, 0.5)],
)
def test_the_steps_are_those_of_a_plain_loop(student, teacher, temperature, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.models.loss.LOGITS_IN_A_CHUNK", {"cpu": 2**16, "cuda": 2**16})
    model, tokenizer = chat_styles.saved_model(tmp_path / "student", **student)
    frozen, _ = chat_styles.saved_model(tmp_path / "teacher", seed=1, **teacher)
    prompts = [tokenizer.encode(row["prompt"] + "\n") for row in ROWS]
    answers = [tokenizer.encode(row["response"] + "<eos>", add_special_tokens=False) for row in ROWS]
    logged = []

    def logits_of(each):
        rows = zip(prompts, answers, strict=True)
        return torch.cat([each(torch.tensor([a + b])).logits[0, len(a) - 1 : -1] for a, b in rows])

    def loss(_):
        logits, taught = logits_of(model), logits_of(frozen).detach()
        taught = F.pad(taught, (0, logits.shape[1] - taught.shape[1]), value=-torch.inf)
        hard = F.cross_entropy(logits, torch.tensor([id for answer in answers for id in answer]))
        soft = F.kl_div((logits / temperature).log_softmax(1), (taught / temperature).softmax(1), reduction="batchmean")
        logged.append([hard.item(), soft.item()])
        return 0.3 * hard + 0.7 * temperature**2 * soft

    _, norms = plain_loop(
        list(model.parameters()), loss, [0] * 3, [0.01] * 3, optimizer=partial(torch.optim.AdamW, eps=1e-5)
    )
    run = {"task": "sft", "train_data": write_rows(tmp_path / "rows.jsonl", ROWS), "save": tmp_path / "run"}
    run |= {"epochs": 3, "lr_decay_style": "constant", "adam_eps": 1e-5, "log_interval": 1, "micro_batch_size": 2}
    taught = {"teacher": tmp_path / "teacher", "distill_weight": 0.7, "distill_temperature": temperature}
    finetune(load_pretrained=tmp_path / "student", **run, **taught)
    found = [[each["loss"], each["metrics"]["teacher_kl"], each["grad_norm"]] for each in records(run["save"], "train")]
    for ours, own, norm in zip(found, logged, norms, strict=True):
        assert_close(ours, [*own, norm], 5e-4)


def divided(*arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatrain.training.replica.MOST_BYTES_HELD_WHOLE", 0)
        patch.setattr("megatrain.engine.gathering._LEAST_ELEMENTS", 100)
        return train(*arguments, **keywords)


@pytest.mark.parametrize(
    ("config", "split"), [("zero3", {}), ("zero1", TENSOR), ("zero1", PIPELINE), ("zero2", CONTEXT)], ids=str
)
def test_the_curve_does_not_depend_on_the_layout(base, corpus, pair, config, split):
    run = {"teacher": base, "distill_temperature": 2, "z_loss": 0.01, "eod_mask_loss": True, "train_iters": 4}
    assert_close(numbers(pair(divided, corpus, config, **run, **split)), numbers(train(corpus, **run)))


def test_a_teacher_with_no_weight_changes_nothing_and_gives_its_tokenizer(base, corpus):
    run = {"train_iters": 3, "z_loss": 0.01}
    assert_close(
        numbers(train(corpus, teacher=base, distill_weight=0, tokenizer=None, **run)), numbers(train(corpus, **run))
    )


def test_a_teacher_that_does_not_fit_or_is_lost_is_refused(base, corpus, tmp_path):
    with pytest.raises(InputError, match=r"--teacher .* has another tokenizer"):
        train(corpus, teacher=base, tokenizer="byte")
    with pytest.raises(InputError, match=r"--teacher .* reads 15 tokens, and this run 20"):
        train(corpus, teacher=base, seq_length=20)
    train(corpus, save=tmp_path / "teacher", train_iters=1, eval_iters=0)
    train(corpus, teacher=tmp_path / "teacher", save=tmp_path / "run", exit_interval=1)
    train(corpus, save=tmp_path / "teacher", train_iters=2, eval_iters=0, keep_last=1)
    shutil.rmtree(tmp_path / "run/teacher_weights")
    with pytest.raises(InputError, match=r"needs its teacher: .*global_step1 now holds other weights"):
        train(corpus, teacher=tmp_path / "teacher", save=tmp_path / "run")
