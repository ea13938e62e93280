"""Each key of a DeepSpeed config is obeyed, reported as having no effect, or refused."""

import json

import pytest

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.compat.deepspeed_json import read_deepspeed_json
from megatrain.config.compat.deepspeed_spelling import KEYS
from tests.helpers import settings_of


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


@pytest.mark.parametrize("value", [1, "auto"])
@pytest.mark.parametrize("section", KEYS)
def test_a_misspelt_key_is_refused_in_every_section(section, value):
    key = max(KEYS[section], key=len)
    misspelt = f"{section}.{key[:2]}{key[3:]}".lstrip(".")
    with pytest.raises(InputError, match=rf'"{misspelt}" .* did you mean {key}\?'):
        read_deepspeed_json(nested(misspelt, value))


@pytest.mark.parametrize("command", ["plan", "pretrain --engine ddp"])
def test_a_misspelt_key_is_refused_without_deepspeed(command, corpus, tmp_path, capsys):
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"overlap_com": True}}))
    assert main(f"{command} --data-path {corpus} --deepspeed_config {path}".split()) == 2
    assert "did you mean overlap_comm?" in capsys.readouterr().err


def test_every_key_of_deepspeeds_own_sections_is_known():
    from megatrain.engine.deepspeed import deepspeed

    zero, precision, monitor = deepspeed.runtime.zero, deepspeed.runtime.precision_config, deepspeed.monitor.config
    models = {
        "zero_optimization": zero.config.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": zero.offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": zero.offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "fp16": precision.DeepSpeedFP16Config,
        "bf16": precision.DeepSpeedBF16Config,
        "compile": deepspeed.compile.config.CompileConfig,
        "comms_logger": deepspeed.comm.config.CommsLoggerConfig,
        "tensorboard": monitor.TensorBoardConfig,
        "csv_monitor": monitor.CSVConfig,
        "wandb": monitor.WandbConfig,
    }
    for section, model in models.items():
        spellings = {each for name, field in model.model_fields.items() for each in (name, field.alias or name)}
        assert spellings <= set(KEYS[section])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("overlap_comm", True, 'it belongs in "zero_optimization"'),
        ("optimizer.params.learning_rate", 0.1, "did you mean lr"),
        ("optimizer.params.lr", 0.1, 'has no "type"'),
        ("amp.enabeld", True, 'no key "enabled"'),
        ("tensorboard", True, "must be a JSON object"),
        ("csv_monitor.output_path", "s3://bucket/logs", "is a URL"),
        ("fp16.consecutive_hysteresis", True, "Megatron's rule"),
        ("data_types.grad_accum_dtype", "bf16", "depend on the layout"),
        ("communication_data_type", "fp16", "for --fp16"),
        ("gradient_allreduce_op", "sum", "number of ranks"),
        ("sparse_attention.mode", "fixed", "lacks it"),
        ("flops_profiler.enabled", True, "--profile-iterations"),
        ("comms_logger.enabled", True, "communication timer"),
        ("comet.enabled", True, "--wandb-project"),
        ("zero_optimization.mics_shard_size", 2, "dropped MiCS"),
        ("zero_optimization.zero_quantized_nontrainable_weights", True, "depend on the layout"),
        ("pipeline.stages", 2, "--pipeline-model-parallel-size"),
        ("scheduler", {"type": "WarmupLR", "params": {"total_num_steps": 5}}, "WarmupLR does not take it"),
        ("scheduler", {"type": "WarmupLR", "params": {"warmup_type": "liner"}}, '"log" or "linear"'),
        ("scheduler", {"type": "WarmupLR", "params": {"last_batch_iteration": 9}}, "keeps its place"),
    ],
)
def test_a_key_that_would_not_be_obeyed_is_refused(key, value, message):
    with pytest.raises(InputError, match=message):
        settings_of(1, nested(key, value))


HPZ = {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 4}}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"csv_monitor": {"enabled": True}}, {"engine": "ddp"}, "needs DeepSpeed"),
        ({"communication_data_type": "bf16"}, {"engine": "ddp", "bf16": True}, "on DeepSpeed"),
        ({"communication_data_type": "bf16"}, {"accumulate_allreduce_grads_in_fp32": True}, "contradicts"),
        ({"optimizer": {"type": "AdamW"}}, {"decoupled_weight_decay": False}, "contradicts"),
        (HPZ, {}, "does not divide the 6 ranks"),
        (HPZ, {"tensor_model_parallel_size": 2}, "does not combine"),
    ],
)
def test_a_key_that_the_flags_defeat_is_refused(config, flags, message):
    with pytest.raises(InputError, match=message):
        settings_of(6, config, **flags)


@pytest.mark.parametrize("comment", ["", "// hjson reads this\n"])
def test_a_key_with_two_values_is_refused(tmp_path, comment):
    (path := tmp_path / "ds.json").write_text(comment + '{"gradient_clipping": 1, "gradient_clipping": 2}')
    with pytest.raises(InputError, match="stands twice"):
        read_deepspeed_json(str(path))


def test_keys_without_effect_are_named_and_never_reach_deepspeed():
    config = {"sparse_gradients": True, "prescale_gradients": True, "amp": {"enabled": False, "opt_level": "O1"}}
    read = read_deepspeed_json(config | {"zero_optimization": {"compute_grad_norm": False, "max_reuse_distance": 0}})
    assert read.rest == {"zero_optimization": {"stage3_max_reuse_distance": 0}}
    assert read.notices[0].endswith("amp, prescale_gradients, sparse_gradients, zero_optimization.compute_grad_norm")


def test_the_wandb_monitor_is_megatrains_own():
    reports = settings_of(1, {"wandb": {"enabled": True, "project": "ours", "team": "us"}}).reports
    assert (reports.wandb_project, reports.wandb_entity) == ("ours", "us")
