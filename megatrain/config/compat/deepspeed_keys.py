"""The keys of a DeepSpeed config that go to DeepSpeed, are refused, or have no effect here."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from megatrain.config.compat.deepspeed_spelling import KEYS
from megatrain.errors import InputError
from megatrain.storage.paths import check_no_secret, check_url

STYLE_OF_SCHEDULER = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
MONITORS = ("tensorboard", "csv_monitor")

_STAGE3_TUNING = [
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold", "max_live_parameters"),
    *("max_reuse_distance", "use_all_reduce_for_fetch_params", "allgather_sequential"),
]
_ZERO_TUNING = [
    *("contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "use_multi_rank_bucket_allreduce"),
    *("allgather_partitions", "allgather_bucket_size", "overlap_comm", "round_robin_gradients", "sub_group_size"),
    *("parameter_alignment", "zero_hpz_partition_size", "memory_efficient_linear"),
    *(f"stage3_{name}" for name in _STAGE3_TUNING),
    *(f"offload_{what}.{name}" for what in ("optimizer", "param") for name in ("device", "pin_memory")),
    *(f"leaf_module.{name}" for name in KEYS["zero_optimization.leaf_module"]),
]
# A test shows of each that it works. No other key reaches DeepSpeed.
PASSED_ON = [
    "communication_data_type",
    *(f"zero_optimization.{name}" for name in _ZERO_TUNING),
    *(f"{monitor}.{name}" for monitor in MONITORS for name in KEYS[monitor]),
]

_OWN_PRECISION = "megatrain keeps fp32 masters; remove it, and use --bf16, --fp16 or --exp-avg-dtype"
_OWN_BATCHES = "it would change the batches, which megatrain makes itself; remove it"
_BY_LAYOUT = "its rounding would make the curve depend on the layout; remove it"
_OWN_STEP = "it would step the optimizer outside megatrain's guards; remove it"
_LACKED = "megatrain lacks it; remove it"
# Unless they are off.
_REFUSED = {
    **dict.fromkeys(["amp.enabled", "torch_autocast.enabled", "fp16.fp16_master_weights_and_grads"], _OWN_PRECISION),
    **dict.fromkeys(["bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"], _OWN_PRECISION),
    **dict.fromkeys(["bfloat16.bf16_master_weights_and_grads", "bfloat16.bf16_optimizer_states"], _OWN_PRECISION),
    **{f"data_types.{name}": _OWN_PRECISION for name in ("param_dtype", "buffer_dtype", "keep_in_fp32_modules")},
    **dict.fromkeys(["curriculum_learning.enabled", "data_efficiency.enabled", "dataloader_drop_last"], _OWN_BATCHES),
    **{f"zero_optimization.{name}": _OWN_STEP for name in ("zenflow", "reflow", "offload_optimizer.super_offload")},
    **dict.fromkeys(["progressive_layer_drop.enabled", "quantize_training.enabled", "eigenvalue.enabled"], _LACKED),
    **dict.fromkeys(["sparse_attention", "compression_training", "weight_quantization", "deterministic_mode"], _LACKED),
    **dict.fromkeys(["hybrid_engine.enabled", "elasticity.enabled", "zero_optimization.zeropp_loco_param"], _LACKED),
    **{
        f"zero_optimization.zero_quantized_{what}": _BY_LAYOUT
        for what in ("weights", "nontrainable_weights", "gradients")
    },
    "fp16.consecutive_hysteresis": "the loss scale follows Megatron's rule, which counts every overflow; remove it",
    "expert_parallel": "use --expert-parallel-size",
    "flops_profiler.enabled": "it would miss most passes; the log has the FLOPs, and --profile-iterations a trace",
    "comms_logger.enabled": "nothing would print it; the log has a communication timer, and --profile-iterations more",
    "comet.enabled": 'use "tensorboard", "csv_monitor" or --wandb-project',
}
# Unless they have one of these values.
_ONLY: dict[str, tuple[list[Any], str]] = {
    "optimizer.params.bias_correction": ([True], "remove it"),
    "optimizer.params.amsgrad": ([False], "remove it"),
    "scheduler.params.warmup_type": (["log", "linear"], 'use "log" or "linear"'),
    "scheduler.params.last_batch_iteration": ([-1], "a resume keeps its place in the schedule itself; remove it"),
    "data_types.grad_accum_dtype": (["fp32"], _BY_LAYOUT),
    "communication_data_type": (["fp32", "bf16", "fp16"], 'use "fp32", or remove it'),
    "gradient_allreduce_op": (["mean"], "a sum would make the curve depend on the number of ranks; remove it"),
    "zero_optimization.offload_optimizer.ratio": ([1], "remove it, to offload the whole optimizer"),
    "zero_optimization.mics_shard_size": ([-1, 0], 'DeepSpeed has dropped MiCS; use "zero_hpz_partition_size"'),
    "tensor_parallel.autotp_size": ([0, 1], "use --tensor-model-parallel-size"),
    "sequence_parallel_size": ([1], "use --context-parallel-size"),
    "pipeline.stages": ([1], "use --pipeline-model-parallel-size"),
    **{f"{monitor}.enabled": ([True, False], "use true or false") for monitor in [*MONITORS, "wandb"]},
}
_NOT_FOR_SCHEDULER = {
    "WarmupLR": ["total_num_steps", "warmup_min_ratio", "cos_min_ratio"],
    "WarmupDecayLR": ["warmup_min_ratio", "cos_min_ratio"],
    "WarmupCosineLR": ["warmup_min_lr", "warmup_max_lr"],
}
_PRECISION_OF_NAME = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


def find(config: Any, key: str) -> Any:
    for part in filter(None, key.split(".")):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def modernise(config: dict[str, Any], name: str) -> None:
    """Give one spelling to each key and value that has several."""
    zero = config.get("zero_optimization")
    if isinstance(zero, bool):
        config["zero_optimization"] = {"stage": int(zero)}
    elif isinstance(zero, dict):
        for old, what in [
            ("cpu_offload", "optimizer"),
            ("cpu_offload_params", "param"),
            ("cpu_offload_param", "param"),
        ]:
            if zero.pop(old, False):
                zero.setdefault(f"offload_{what}", {"device": "cpu"})
                if find(zero, f"offload_{what}.device") == "none":
                    raise InputError(f'"{old}" and "offload_{what}" in {name} contradict each other; remove one')
        for short in zero.keys() & _STAGE3_TUNING:
            value = zero.pop(short)
            if zero.setdefault(f"stage3_{short}", value) != value:
                raise InputError(f'"{short}" and "stage3_{short}" in {name} contradict each other; remove one')
    for section, key in [("", "communication_data_type"), ("data_types", "grad_accum_dtype")]:
        if isinstance(kind := find(config, f"{section}.{key}"), str):
            find(config, section)[key] = _PRECISION_OF_NAME.get(kind := kind.removeprefix("torch."), kind)


def passed_on(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a config that goes to DeepSpeed."""
    passed: dict[str, Any] = {}
    for key in PASSED_ON:
        if (value := find(config, key)) is not None:
            *sections, last = key.split(".")
            place = passed
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value
    return passed


def idle_keys(config: Mapping[str, Any], used: Collection[str], section: str = "") -> Iterator[str]:
    """Yield the keys that are not `used`. A section of which nothing is used stands for all its keys."""
    for key, value in config.items():
        whole = f"{section}.{key}" if section else key
        if whole in used:
            continue
        if isinstance(value, dict) and any(each.startswith(f"{whole}.") for each in used):
            yield from idle_keys(value, used, whole)
        else:
            yield whole


def refuse_unsupported(config: Mapping[str, Any], name: str) -> None:
    def refuse(key: str, way_out: str) -> None:
        raise InputError(f'"{key}": {json.dumps(find(config, key), default=str)} in {name} is not supported; {way_out}')

    for key in KEYS:
        if not isinstance(find(config, key), dict | None):
            refuse(key, "it must be a JSON object")
    kind = find(config, "optimizer.type")
    if kind is not None and str(kind).lower() not in ("adam", "adamw", "fusedadam"):
        refuse("optimizer.type", _instead_of_optimizer(str(kind).lower()))
    kind = find(config, "scheduler.type")
    if kind is not None and str(kind) not in STYLE_OF_SCHEDULER:
        refuse("scheduler.type", f"use one of {', '.join(STYLE_OF_SCHEDULER)}, or --lr-decay-style")
    for key in (f"scheduler.params.{each}" for each in _NOT_FOR_SCHEDULER.get(str(kind), [])):
        if find(config, key) is not None:
            refuse(key, f"{kind} does not take it; remove it")
    for key, way_out in _REFUSED.items():
        if _is_on(find(config, key)):
            refuse(key, way_out)
    for key, (values, way_out) in _ONLY.items():
        if find(config, key) not in [None, *values]:
            refuse(key, way_out)
    for what in ["zero_optimization.offload_optimizer", "zero_optimization.offload_param"]:
        if find(config, f"{what}.device") == "nvme":
            disk = str(find(config, f"{what}.nvme_path"))
            absent = "" if os.path.isdir(disk) else f"it needs an NVMe disk at {disk}, which this machine lacks, and "
            refuse(
                f"{what}.device", f'{absent}megatrain saves and checks the state in memory, so use "cpu", or more ranks'
            )
        if find(config, f"{what}.device") not in (None, "none", "cpu"):
            refuse(f"{what}.device", 'use "cpu"')
    for key in (f"{monitor}.output_path" for monitor in MONITORS):
        check_url(str(find(config, key)), f'"{key}" in {name}', is_allowed=False)
    check_no_secret(json.dumps(config, default=str), name)  # since the config is stored with the run


def _is_on(value: Any) -> bool:
    """Return whether a section is on: it has no switches, or one of them is true."""
    switches = list(_switches_in(value))
    return any(switches) if switches else bool(value)


def _switches_in(section: Any) -> Iterator[Any]:
    for key, value in section.items() if isinstance(section, Mapping) else ():
        yield from [value] if key == "enabled" else _switches_in(value)


def _instead_of_optimizer(kind: str) -> str:
    if kind.startswith(("onebit", "zeroone")):
        return 'it compresses what the ranks send, so its curve depends on their number; use "AdamW"'
    if kind == "muon":
        return "remove the optimizer, and use --optimizer muon"
    return 'megatrain has only Adam and Muon, so use "Adam" or "AdamW"'
