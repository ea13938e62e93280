"""A model that is not built in is never whole on a rank, under ZeRO-3 or in `evaluate`."""

import copy
import ctypes
import gc
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import megatrain
from megatrain.convert.importing import open_hugging_face
from megatrain.engine import gathering
from megatrain.models.deferred import DeferredWeights
from tests.comparing import assert_close
from tests.convert.test_huggingface import GROUPED, OTHERS, SIZES, saved, saved_with_tokenizer
from tests.engine.test_own_models import CONSTANT
from tests.helpers import evaluate, finetune, record, stored_tensors, train, write_rows
from tests.tasks.test_choices_and_responses import PAIRS

WIDTH = 260  # a square matrix is then large enough to be deferred


class Varied(nn.Module):
    """Makes its weights in many ways, with buffers and plain tensors drawn in between."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, WIDTH, padding_idx=2)
        self.register_buffer("features", torch.randn(WIDTH, WIDTH) / 16, persistent=False)
        layer = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(8))
        self.scaled = nn.Parameter(0.02 * torch.randn(WIDTH, WIDTH) / 3)
        self.mix = torch.rand(WIDTH, WIDTH, generator=torch.Generator().manual_seed(1)) / WIDTH
        self.head = nn.Linear(WIDTH, 300)
        self.head.weight = self.table.weight
        self.table.weight.data *= 0.1
        nn.init.trunc_normal_(self.layers[0].weight, std=0.02, a=-0.04, b=0.04)
        nn.init.xavier_uniform_(self.layers[1].weight, generator=torch.Generator().manual_seed(2))
        nn.init.eye_(self.layers[2].weight)
        self.layers[3].weight.detach().numpy()[0] = 1
        self.layers[4].weight.data[:9].normal_(std=0.01)
        self.layers[5].weight.data = self.layers[4].weight.data.t().contiguous().bfloat16().float()
        self.layers[4].weight.data.mul_(torch.rand(WIDTH))
        self.layers[6].requires_grad_(False)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, tokens):
        x = self.table(tokens) @ self.features + self.shift
        for layer in self.layers:
            x = x + layer(x).tanh() / 4
        return self.head(x @ self.scaled + x @ self.mix.to(x))


def built(builder):
    torch.manual_seed(0)
    return builder(), torch.get_rng_state()


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_deferred_weight_that_other_tensors_share_or_copy_gives_them_its_values():
    def builder():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(9)))
        model.register_buffer("first", model[0].weight.detach())
        model.register_buffer("second", torch.zeros(1).new_tensor(model[1].weight.data))
        return model

    with DeferredWeights() as deferred:
        model, _ = built(builder)
    deferred.settle(model)
    torch.testing.assert_close(list(model.buffers()), list(built(builder)[0].buffers()), atol=0, rtol=0)


def test_a_deferred_model_has_the_values_that_its_builder_gives():
    expected, state = built(Varied)
    with DeferredWeights() as deferred:
        model, deferred_state = built(Varied)
    deferred.settle(model)
    assert torch.equal(deferred_state, state)
    held = [name for name, each in model.named_parameters() if each.dim() == 2 and each not in deferred.parameters]
    assert held == ["layers.2.weight", "layers.3.weight"]
    for parameter, original in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(deferred.values_of(parameter), original)
    torch.testing.assert_close([*model.buffers(), model.mix], [*expected.buffers(), expected.mix], atol=0, rtol=0)


class Distilling(megatrain.Task):
    def phases(self, model):
        teacher = copy.deepcopy(model.layers[7]).requires_grad_(False)

        def losses(model, tokens):
            logits = model(tokens)
            target = teacher.to(logits.device)(logits[..., :WIDTH]).mean()
            return {"loss": F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]) + target}

        return [megatrain.Phase("model", model, None, losses)]


def test_a_builders_model_starts_and_resumes_the_same_when_it_is_born_sharded(pair, tmp_path):
    data = list(torch.randint(300, (8, 6), generator=torch.Generator().manual_seed(0)))
    run = {"model": Varied, "task": Distilling(), "train_data": data, "global_batch_size": 8, **CONSTANT, "lr": 1e-4}
    alone = record(**run)
    parts = [pair(record, "zero3", save=tmp_path, exit_interval=2, **run) for _ in range(2)]
    assert_close(parts[0].losses + parts[1].losses, alone.losses)
    assert_close(parts[0].norms + parts[1].norms, alone.norms, 1e-3)


@pytest.mark.slow
def test_a_new_layer_of_a_transformers_model_starts_the_same_on_any_layout(pair, corpus, tmp_path):
    saved_with_tokenizer(transformers.GPTNeoXConfig(**SIZES | {"hidden_size": 256}, intermediate_size=256), tmp_path)
    run = {"load_pretrained": tmp_path, "train_data": corpus, "ignore_layers": ["*.layers.1.mlp"], "seq_length": 16}
    run |= {"epochs": None, "train_iters": 2, "lr": 0}
    assert_close(pair(finetune, "zero3", save=tmp_path / "two", **run), finetune(save=tmp_path / "one", **run))
    one, two = (stored_tensors(tmp_path / name / "global_step2") for name in ("one", "two"))
    up, down = (f"weights/gpt_neox.layers.1.mlp.dense_{name}.weight" for name in ("h_to_4h", "4h_to_h"))
    assert torch.equal(one[up], two[up]) and not torch.equal(one[up], one[down])
    assert one[up].std().item() == pytest.approx(0.02, rel=0.05)


FILES = OTHERS | {
    "stacked experts": lambda: transformers.Qwen3MoeConfig(
        **GROUPED, num_experts=11, num_experts_per_tok=2, moe_intermediate_size=8, hidden_act="gelu"
    ),
    "opt": lambda: transformers.OPTConfig(**SIZES, ffn_dim=8, word_embed_proj_dim=16),
}


@pytest.mark.parametrize("kind", FILES)
def test_any_run_of_a_tensor_is_read_without_loading_the_model(kind, tmp_path, monkeypatch):
    expected = saved(FILES[kind](), tmp_path).state_dict()
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    stored = open_hugging_face(str(tmp_path), "--load")
    assert stored.shapes() == {name: tuple(tensor.shape) for name, tensor in expected.items()}
    for name, tensor in expected.items():
        start, stop = tensor.numel() // 3, tensor.numel() - 1
        assert torch.equal(stored.read(f"weights/{name}", start, stop), tensor.flatten()[start:stop])


def evaluate_divided(**keywords):
    """The scores, and how often a rank gathered weights."""
    gatherings = []
    gathered = gathering._Unit.gathered
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatrain.training.replica.MOST_BYTES_HELD_WHOLE", 0)
        patch.setattr(gathering, "_LEAST_ELEMENTS", 50)
        patch.setattr(gathering._Unit, "gathered", lambda unit: gatherings.append(1) or gathered(unit))
        return evaluate(**keywords), len(gatherings)


@pytest.mark.parametrize("kind", ["stacked experts", "built in"])
def test_divided_weights_score_and_write_as_whole_ones(kind, pair, tmp_path):
    config = transformers.GPT2Config(**SIZES) if kind == "built in" else FILES[kind]()
    saved_with_tokenizer(config, tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS[:5])
    run = {"load": tmp_path, "task": "sft", "data": rows, "micro_batch_size": 2, "generated_rows": 5}
    scores, gatherings = pair(evaluate_divided, predictions=tmp_path / "two.jsonl", **run)
    assert scores == pytest.approx(evaluate(predictions=tmp_path / "one.jsonl", **run), rel=1e-5)
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
    assert gatherings


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_an_own_model_is_divided_if_it_trained_under_zero3(config, corpus, pair, tmp_path):
    model = f"{__file__}:Varied"
    trained = train(corpus, config, model=model, save=tmp_path, train_iters=1, lr=0, split="1,0,0", seed=7)
    run = {"load": tmp_path, "model": model, "data": corpus, "task": "lm"}
    scores, gatherings = pair(evaluate_divided, **run)
    assert scores == pytest.approx(evaluate(**run), rel=1e-5)
    assert scores["loss"] == pytest.approx(trained.losses[0], rel=0.1)
    assert bool(gatherings) == (config == "zero3")


LARGE = SIZES | {"hidden_size": 512, "num_hidden_layers": 32, "intermediate_size": 2048}
LARGE_BYTES = 4 * 32 * 12 * 512**2  # 403 MB


def large():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**LARGE))


def growth_in(function, **keywords):
    """How far this process's resident memory rose during a call, in bytes."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = status("VmRSS")
    function(**keywords)
    return status("VmHWM") - before


def train_little(**keywords):
    config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6, "stage3_prefetch_bucket_size": 10**6}}
    config["zero_optimization"]["stage3_max_live_parameters"] = 10**7
    config["zero_optimization"]["stage3_max_reuse_distance"] = 0
    run = {"tokenizer": "byte", "seq_length": 8, "micro_batch_size": 1, "train_iters": 1, "precision": "fp32"}
    megatrain.finetune(deepspeed_config=config, freeze=["*"], unfreeze=["*norm"], **run, **keywords)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="measures a Linux host's memory")
def test_no_rank_ever_holds_the_whole_model(four, corpus, tmp_path):
    for name, config in [("small", OTHERS["gpt_neox"]()), ("large", transformers.GPTNeoXConfig(**LARGE))]:
        saved_with_tokenizer(config, tmp_path / name)
    text = tmp_path / "text.txt"
    text.write_text("the cat sat on the mat")
    four(train_little, load_pretrained=tmp_path / "small", train_data=corpus)  # which imports everything
    for function, keywords in [
        (train_little, {"load_pretrained": tmp_path / "large", "train_data": corpus}),
        (train_little, {"model": large, "train_data": corpus}),
        (evaluate_divided, {"load": tmp_path / "large", "data": text, "seq_length": 8}),
    ]:
        shares = [growth / LARGE_BYTES for growth in four.each(growth_in, function, **keywords)]
        print(shares)
        assert max(shares) < 0.8
