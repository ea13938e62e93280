import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.commands.flags import parse_flags
from megatrain.commands.reference import reference_page
from megatrain.config.presets.registry import PRESETS
from megatrain.config.resolve import OPTIONS, gather, resolve
from tests.helpers import LAYOUTS, ROOT, settings_of


def parsed(line, ranks=1):
    return resolve(gather(parse_flags("pretrain", line.split())), ranks)


def test_flags_take_either_spelling_and_aliases():
    settings = parsed(
        "--num_layers=3 --batch-size 2 --bf16 --no-compile --data_path 1 a_b 2 c --train-iters 1e3 --deepspeed"
    )
    assert (settings.model.num_layers, settings.training.micro_batch_size, settings.training.train_iters) == (
        3,
        2,
        1000,
    )
    assert (settings.engine.precision, settings.engine.compile) == ("bf16", False)
    assert settings.data.data_path == ("1", "a_b", "2", "c")


def test_defaults_are_megatrons_but_for_dropout():
    flat = parsed("").flat()
    expected = {
        "weight_decay": 0.01,
        "clip_grad": 1,
        "adam_beta2": 0.999,
        "split": "969,30,1",
        "lr_decay_style": "linear",
    }
    assert flat | expected | {"min_lr": 0, "hidden_dropout": 0, "attention_dropout": 0} == flat


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-lay 2", "unknown flag --num-lay; did you mean --num-layers"),
        ("--num-layers two", "--num-layers must be a whole number, not 'two'"),
        ("--num-layers 0", "must be at least 1"),
        ("--lr nan", "must be a number"),
        ("--lr", "expected one argument"),
        ("--precision bf61", "did you mean bf16"),
        ("--bf16 --fp16", "--bf16 contradicts --fp16"),
        ("--model lama", "did you mean llama"),
        ("--hidden-size 100 --num-attention-heads 3", "not a multiple of --num-attention-heads 3; try .* 2 or 4"),
        ("--num-key-value-heads 3", r"--num-attention-heads 4 \(the default\) is not a multiple"),
        ("--model llama --hidden-size 12", "heads of even size"),
        ("--seq-length 65 --max-position-embeddings 64", "try --seq-length 64"),
        ("--min-lr 1", "above --lr"),
        ("--lr-warmup-iters 5 --lr-warmup-fraction 0.1", "set the same thing"),
        ("--config none.yaml", "--config none.yaml: No such file"),
        ("--deepspeed_config none.json", "--deepspeed_config none.json: No such file"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(InputError, match=message):
        parsed(line)


@given(
    st.lists(
        st.sampled_from([option.flag for option in OPTIONS.values()])
        | st.sampled_from(["0", "3", "-1", "x", "0.5", ""]),
        max_size=5,
    )
)
def test_any_command_line_resolves_or_is_refused_cleanly(words):
    try:
        training = resolve(gather(parse_flags("pretrain", words)), 1).training
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert training.global_batch_size == training.micro_batch_size * training.gradient_accumulation_steps


def test_flags_override_the_run_file_which_overrides_the_preset(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "preset: llama-tiny\nnum-layers: 5\nlr: 1e-4\nhidden_size: 64\nfp16: true\nswiglu: false\ndata_path: [1, a]\n"
    )
    settings = parsed(f"--config {path} --hidden-size 32 --lr-warmup-iters 7 --bf16")
    assert (settings.model.num_layers, settings.model.hidden_size, settings.model.num_key_value_heads) == (5, 32, 2)
    assert (settings.model.swiglu, settings.model.normalization, settings.engine.precision) == (
        False,
        "rmsnorm",
        "bf16",
    )
    assert (settings.schedule.min_lr, settings.schedule.lr_warmup_iters) == (pytest.approx(1e-5), 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_layer: 2", "did you mean num_layers"),
        ("- a", "one `flag: value`"),
        ("a: [", "not valid YAML"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("swiglu: 3", "must be true or false"),
    ],
)
def test_a_bad_run_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parsed(f"--config {tmp_path}/run.yaml")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resolves(preset):
    assert parsed(f"--preset {preset}", ranks=4).model.num_layers == PRESETS[preset]["num_layers"]


size = st.none() | st.integers(1, 24)


@given(size, size, size, st.integers(1, 4))
def test_batch_sizes_multiply_out_or_are_refused(total, micro, passes, ranks):
    asked = {"global_batch_size": total, "micro_batch_size": micro, "gradient_accumulation_steps": passes}
    unit = (micro or 1) * (passes or 1) * ranks
    if total is None or (total == unit if micro and passes else total % unit == 0):
        training = settings_of(ranks, **asked).training
        assert training.global_batch_size == training.micro_batch_size * training.gradient_accumulation_steps * ranks
        assert all(getattr(training, name) == value for name, value in asked.items() if value)
    else:
        with pytest.raises(InputError, match="; try a "):
            settings_of(ranks, **asked)


def test_batch_sizes_that_do_not_multiply_out_name_each_factor_its_source_and_values_that_work():
    with pytest.raises(InputError) as refusal:
        settings_of(2, {"train_batch_size": 20, "gradient_accumulation_steps": 3}, micro_batch_size=4)
    assert str(refusal.value) == (
        '"train_batch_size": 20 in deepspeed_config is not --micro-batch-size 4 x "gradient_accumulation_steps": 3 in '
        "deepspeed_config x 2 ranks = 24; try a micro-batch of 2 with 5 accumulation steps, or a global batch of 24"
    )


def test_the_reference_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference_page(), "run `make docs`"


def test_help_imports_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from megatrain.commands.main import main; main(['pretrain', '-h'])"
    )
    assert "--train-iters" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout


@pytest.mark.parametrize("name", LAYOUTS)
def test_shipped_configs_choose_only_the_layout(name):
    request = gather(parse_flags("pretrain", ["--deepspeed_config", f"{ROOT}/ds_configs/{name}.json"]))
    assert request.deepspeed.choices.keys() == {"zero_stage"}
    assert request.deepspeed.offloads("optimizer") == ("offload" in name)


def test_the_json_chooses_settings():
    optimizer = {"type": "AdamW", "params": {"lr": 0.2, "betas": [0.8, 0.9], "weight_decay": 0.3}}
    config = {"optimizer": optimizer, "fp16": {"enabled": True, "initial_scale_power": 4}, "zero_optimization": True}
    flat = settings_of(2, config | {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}).flat()
    expected = {"lr": 0.2, "adam_beta1": 0.8, "weight_decay": 0.3, "precision": "fp16", "initial_loss_scale": 16}
    assert flat | expected | {"zero_stage": 1, "global_batch_size": 12} == flat


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"gradient_clipping": 0.5}, {"clip_grad": 1}, '--clip-grad 1.0 contradicts "gradient_clipping": 0.5'),
        ({"zero_optimization": {"stage": 2}}, {"zero_stage": 3}, "--zero-stage 3 contradicts"),
        ({"fp16": {"enabled": True}}, {"bf16": True}, '--bf16 contradicts "fp16.enabled": true'),
        ({"bf16": {"enabled": False}}, {"bf16": True}, '--bf16 contradicts "bf16.enabled": false'),
        ({"optimizer": {"type": "Adam", "params": {"lr": 1}}}, {"lr": 2}, "--lr 2.0 contradicts"),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_decay_style": "cosine"}, "contradicts"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {"min_lr": 1e-5}, "sets its own final rate"),
        ({"optimizer": {"type": "Lamb"}}, {}, '"optimizer.type": "Lamb" .* not supported'),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, {}, 'use "cpu"'),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, "raise the stage to 3"),
        ({"zero_optimization": {"stage": 4}}, {}, "must be one of 0, 1, 2, 3"),
    ],
)
def test_a_json_that_cannot_be_honoured_is_refused(config, flags, message):
    with pytest.raises(InputError, match=message):
        settings_of(1, config, **flags)


KEYS = ["zero_optimization", "stage", "optimizer", "scheduler", "type", "params", "betas", "fp16", "bf16", "enabled"]
LEAVES = st.sampled_from([None, True, False, 0, 2, -1.5, "auto", "Adam", "WarmupLR", [], [0.9, 0.99], ["auto", 0.9]])


@given(st.recursive(LEAVES, lambda inner: st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)))
def test_any_json_resolves_or_is_refused_cleanly(tmp_path, value):
    (tmp_path / "ds.json").write_text(json.dumps(value))
    try:
        assert parsed(f"--deepspeed_config {tmp_path}/ds.json").engine.zero_stage in range(4)
    except InputError as error:
        assert "ds.json" in str(error)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("train_iters: 010", 10),
        ("train_iters: 1_000", 1000),
        ("train_iters: 1e3", 1000),
        ("train_iters: 10.000", "must be a whole number, not '10.000'"),
        ("train_iters: 5\ntrain_iters: 6", "line 2 gives train_iters a second value"),
    ],
)
def test_a_run_files_numbers_are_read_as_they_look_or_refused(tmp_path, text, outcome):
    (tmp_path / "run.yaml").write_text(text)
    if isinstance(outcome, int):
        assert settings_of(config=tmp_path / "run.yaml").training.train_iters == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            settings_of(config=tmp_path / "run.yaml")
