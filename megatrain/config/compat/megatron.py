"""The flags of Megatron-DeepSpeed and GLM that are not megatrain's own, and what they mean here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatrain.config.options import Choice, Choices, agree, build, option
from megatrain.errors import InputError, suggestion
from megatrain.storage.paths import path_of

# They pick a kernel or a way to communicate, or ask for what is always done here.
WITHOUT_EFFECT = frozenset(
    """
    attention_softmax_in_fp32 checkpoint_in_cpu checkpoint_num_layers contigious_checkpointing cpu_torch_adam ddp_impl
    deepspeed_activation_checkpointing distribute_saved_activations distributed_backend ds_fused_adam eval_batch_size
    local_rank log_batch_size_to_tensorboard log_memory_to_tensorboard log_throughput log_timers_to_tensorboard
    log_validation_ppl_to_tensorboard make_vocab_size_divisible_by mmap_warmup moe_grouped_gemm moe_permute_fusion
    moe_shared_expert_overlap moe_token_dispatcher_type muon_nesterov muon_no_split_qkv muon_use_nesterov
    no_async_tensor_model_parallel_allreduce no_bias_dropout_fusion no_bias_gelu_fusion no_bias_swiglu_fusion
    no_gradient_accumulation_fusion no_lazy_loader no_load_rng no_masked_softmax_fusion no_persist_layer_norm
    no_query_key_layer_scaling no_rope_fusion no_save_rng no_scatter_gather_tensors_in_pipeline openai_gelu
    overlap_grad_reduce overlap_param_gather override_lr_scheduler override_opt_param_scheduler overwrite
    partition_activations recompute_method recompute_num_layers resume_dataloader
    synchronize_each_layer tensorboard_log_interval tensorboard_queue_size timing_log_level timing_log_option
    transformer_impl use_cpu_initialization use_flash_attn use_flash_attn_builder use_flash_attn_triton
    use_flash_attn_v1 use_flash_attn_v2 use_mcore_models use_pin_memory use_precision_aware_optimizer use_tutel
    """.split()  # noqa: SIM905 (a list would take a line for each)
)

# Each with the way out.
LACKED = {
    **dict.fromkeys(
        [
            *("apply_residual_connection_post_layernorm", "embed_layernorm"),
            *("fp32_residual_connection", "init_method_xavier_uniform", "sandwich_ln", "encoder_decoder"),
        ],
        "remove it, or bring a model of your own with --model FILE.py:NAME",
    ),
    **dict.fromkeys(
        ["random_ltd", "data_efficiency_curriculum_learning", "random_position", "no_shuffle_block", "masked_lm"],
        "remove it",
    ),
    **dict.fromkeys(["short_seq_prob", "single_span_prob", "fp16_lm_cross_entropy"], "remove it"),
    **dict.fromkeys(["fp8_param_gather", "no_fp8_wgrad", "first_last_layers_bf16"], "remove it"),
    **dict.fromkeys(
        ["fp8_margin", "fp8_interval", "fp8_amax_history_len", "fp8_amax_compute_algo"],
        "remove it; it is for delayed scaling, and here each scale comes from the tensor at hand",
    ),
    **dict.fromkeys(["fp8", "fp8_hybrid"], "use --fp8-format hybrid"),
    "fp8_e4m3": "use --fp8-format e4m3",
    **dict.fromkeys(["start_weight_decay", "end_weight_decay"], "use one --weight-decay"),
    "cpu_optimizer": "use --deepspeed_config ds_configs/zero2_offload.json",
    "no_save_optim": "remove it; best/ holds no optimizer state",
    "test_data_path": "score that file with `megatrain evaluate`",
    "transformer_xl": "use --model glm with --mem-length",
}

Meaning = Callable[[str, str, Any], None]  # says that a flag of theirs gives a setting of ours this value

_SPLIT_STEMS = {"train_data": ["train"], "valid_data": ["dev", "val", "valid", "validation"], "test_data": ["test"]}
LENGTHS = [(f"{each}_iters", f"{each}_samples", f"{each}_tokens") for each in ("train", "lr_decay", "lr_warmup")]
_LLAMA3_ROPE_SCALING = 8.0
_DELTA_SIZES = {"num_key_heads": 16, "num_value_heads": 32, "key_head_dim": 128, "value_head_dim": 128}
_NEEDS_A_MODEL = "--tokenizer-model FILE, or --tokenizer-model-type NAME"
_TOKENIZERS = {
    **dict.fromkeys(["GPTSentencePieceTokenizer", "SentencePieceTokenizer", "Llama2Tokenizer"], _NEEDS_A_MODEL),
    **dict.fromkeys(["ChineseSPTokenizer", "HFTokenizer", "HuggingFaceTokenizer"], _NEEDS_A_MODEL),
    **dict.fromkeys(["BertWordPieceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"], _NEEDS_A_MODEL),
    "GPT2BPETokenizer": "--vocab-file and --merge-file, or --tokenizer-model-type gpt2",
    "CharacterLevelTokenizer": "",
    "NullTokenizer": "--vocab-size",
}


@dataclass(frozen=True)
class OtherTrainersSettings:
    """As Megatron-DeepSpeed and GLM spell it"""

    train_samples: int | None = option(None, "--train-iters, in samples.", least=1)
    train_tokens: int | None = option(None, "The same in tokens. The shortest length that is given counts.", least=1)
    lr_decay_samples: int | None = option(None, "--lr-decay-iters, in samples.", least=1)
    lr_decay_tokens: int | None = option(None, "The same in tokens.", least=1)
    lr_warmup_samples: int | None = option(None, "--lr-warmup-iters, in samples.", least=0)
    lr_warmup_tokens: int | None = option(None, "The same in tokens.", least=0)
    finetune: bool = option(False, "Take --load as --load-pretrained.")
    load_lr_scheduler: bool = option(True, "--no-load-lr-scheduler is --reset-lr-schedule.")
    use_checkpoint_opt_param_scheduler: bool = option(
        False, "Resume with the checkpoint's schedule, and not the flags'.", aliases=["use_checkpoint_lr_scheduler"]
    )
    experiment_name: str | None = option(None, "The run folder is this folder in --save.")
    data_dir: str | None = option(
        None, "A folder with files named train, dev or val, and test.", metavar="DIR", takes_url=True
    )
    train_data_path: tuple[str, ...] = option(
        (), "--data-path, with all of it for training.", metavar="[W] P", takes_url=True
    )
    valid_data_path: tuple[str, ...] = option((), "--valid-data.", metavar="P", takes_url=True)
    data_impl: str | None = option(None, "Only the memory-mapped format is read.", choices=["mmap", "infer"])
    tokenizer_type: str | None = option(None, "The kind, whose files other flags must name.", metavar="T")
    tokenizer_model_type: str | None = option(None, "--tokenizer.", metavar="NAME", takes_url=True)
    cloze_eval: bool = option(False, "Checks that the task fills a blank: multiple-choice, or one with a --pattern.")
    pattern_id: int | None = option(None, "GLM's own patterns are not here, so it needs a --pattern.", least=0)
    pipeline_parallel: bool = option(True, "--no-pipeline-parallel is one stage.")
    accumulate_allreduce_grads_in_fp32: bool = option(False, "Gradients are summed in fp32 with or without it.")
    use_distributed_optimizer: bool = option(False, "--zero-stage 1.")
    recompute_activations: bool = option(False, "--recompute-granularity selective.")
    position_embedding_type: str | None = option(None, "Rotary or not.", choices=["learned_absolute", "rope"])
    use_rope_scaling: bool = option(False, "Slow the low rotary frequencies, as Llama 3.1 does.")
    experimental_attention_variant: str | None = option(
        None,
        "Needs --linear-attention-freq, and gives its blocks Megatron's default sizes.",
        choices=["gated_delta_net"],
    )
    moe_router_pre_softmax: bool = option(False, "--no-moe-norm-topk-prob.")
    group_query_attention: bool = option(False, "Use --num-query-groups.")
    num_query_groups: int = option(1, "--num-key-value-heads, with that flag.", least=1)


def translated(given: Choices, by_epochs: bool) -> tuple[Choices, list[str]]:
    """Return the choices in megatrain's terms, and the origins of those that have no effect."""
    theirs = build(OtherTrainersSettings, given)
    idle = set(WITHOUT_EFFECT)
    if by_epochs:
        idle.add("eval_iters")
    choices = {name: choice for name, choice in given.items() if name not in idle}
    if not theirs.group_query_attention:
        idle.add("num_query_groups")

    def mean(flag: str, name: str, value: Any) -> None:
        agree(choices, name, Choice(value, given[flag].origin))

    _translate_folders(theirs, choices, mean, overwrites="overwrite" in given)
    _translate_data(theirs, choices, mean, by_epochs)
    _translate_model(theirs, choices, mean)
    _check_cloze(theirs, choices)
    return choices, [choice.origin for name, choice in given.items() if name in idle]


def _translate_folders(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning, overwrites: bool) -> None:
    has_both = {"load", "save"} <= choices.keys()
    is_one_folder = has_both and path_of(choices["load"].value) == path_of(choices["save"].value)
    if theirs.finetune and is_one_folder:
        raise InputError("--finetune would resume the run in --load, since --save is the same folder; save to another")
    if theirs.finetune and "load" in choices:
        mean("finetune", "load_pretrained", choices.pop("load").value)
    if not theirs.load_lr_scheduler:
        mean("load_lr_scheduler", "reset_lr_schedule", True)
    if theirs.experiment_name and "save" in choices:
        for name in ["save", "load"] if is_one_folder else ["save"]:
            choices[name] = Choice(str(path_of(choices[name].value) / theirs.experiment_name), choices[name].origin)
    if overwrites and "save" in choices and (path_of(choices["save"].value) / "latest").exists():
        raise InputError(f"--overwrite never deletes a run; remove {choices['save'].value}, or the flag to resume it")


def _translate_data(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning, by_epochs: bool) -> None:
    if "train_data" in choices and not by_epochs:
        mean("train_data", "data_path", (choices.pop("train_data").value,))
    if theirs.train_data_path:
        mean("train_data_path", "data_path", theirs.train_data_path)
        mean("train_data_path", "split", "1,0,0")
    if theirs.valid_data_path:
        without_weights = tuple(word for word in theirs.valid_data_path if not word.replace(".", "").isdecimal())
        mean("valid_data_path", "valid_data", without_weights)
    if theirs.data_dir:
        for name, file in _files_in(theirs.data_dir).items():
            choices.setdefault(name, Choice((file,) if name == "valid_data" else file, choices["data_dir"].origin))
    if theirs.tokenizer_model_type:
        mean("tokenizer_model_type", "tokenizer", theirs.tokenizer_model_type)
    if theirs.tokenizer_type:
        _settle_tokenizer(choices["tokenizer_type"], choices)


def _translate_model(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning) -> None:
    if not theirs.pipeline_parallel:
        mean("pipeline_parallel", "pipeline_model_parallel_size", 1)
    if theirs.use_distributed_optimizer:
        mean("use_distributed_optimizer", "zero_stage", 1)
    if theirs.recompute_activations:
        mean("recompute_activations", "recompute_granularity", "selective")
    if theirs.position_embedding_type:
        mean("position_embedding_type", "use_rotary_position_embeddings", theirs.position_embedding_type == "rope")
    for name, size in _DELTA_SIZES.items() if theirs.experimental_attention_variant else ():
        choices.setdefault(f"linear_{name}", Choice(size, choices["experimental_attention_variant"].origin))
    if theirs.moe_router_pre_softmax:
        mean("moe_router_pre_softmax", "moe_norm_topk_prob", False)
    if theirs.use_rope_scaling and "rope_scaling_factor" not in choices:
        mean("use_rope_scaling", "rope_scaling_factor", _LLAMA3_ROPE_SCALING)
    if theirs.group_query_attention and ("num_query_groups" in choices or "num_key_value_heads" not in choices):
        mean("group_query_attention", "num_key_value_heads", theirs.num_query_groups)


def refuse_other_meanings(asked: Choices, earlier: Mapping[str, Any]) -> None:
    """Refuse flags that would do something else in Megatron, unless the `earlier` run or model has settled them."""
    theirs = build(OtherTrainersSettings, asked)
    factor = asked.get("rope_scaling_factor")
    has_kind = theirs.use_rope_scaling or "rope_scaling_type" in asked
    if factor and not has_kind and factor.value != earlier.get("rope_scaling_factor"):
        raise InputError(f"{factor} has no effect without --use-rope-scaling or --rope-scaling-type; add one")
    files = list(asked["valid_data"].value) if theirs.valid_data_path else []
    if len(files) > 1 and files != earlier.get("valid_data"):
        raise InputError(
            f"{asked['valid_data_path']} would be scored as one blend, which megatrain lacks; give the files to "
            "--valid-data, which scores each and selects the best by the first"
        )


def lengths_in_iterations(asked: Choices, samples: int, tokens: int) -> Choices:
    """Convert the lengths that were given in samples or tokens, from the number of those in an iteration."""
    lengths = {}
    for names in LENGTHS:
        length = names[0]
        units = dict(zip(names, (1, samples, tokens), strict=True))
        given = {name: asked[name] for name in units if name in asked}
        if not given.keys() - {length}:
            continue
        if len(given) > 1 and length != "train_iters":
            raise InputError(f"{' and '.join(map(str, given.values()))} set the same thing; remove one")
        if "rampup_batch_size" in asked:
            raise InputError(f"{[*given.values()][-1]} needs one batch size; give it in iterations, or no ramp-up")
        # Megatron runs whole batches: as many as fit in the samples, or until the tokens are reached.
        counts = {
            name: choice.value // units[name] if name.endswith("samples") else math.ceil(choice.value / units[name])
            for name, choice in given.items()
        }
        least = min(counts, key=counts.__getitem__)
        lengths[length] = Choice(max(counts[least], int(length != "lr_warmup_iters")), given[least].origin)
    return lengths


def _files_in(folder: str) -> dict[str, str]:
    path = path_of(folder)
    files: dict[str, str] = {}
    for name, stems in _SPLIT_STEMS.items():
        found = sorted(str(file) for file in path.glob("*") if file.name.partition(".")[0].lower() in stems)
        if len(found) > 1 or not (found or name != "train_data"):
            raise InputError(
                f"--data-dir {folder} has {' and '.join(found) or 'no file named train'}; name the files with "
                "--train-data, --valid-data and --test-data instead"
            )
        files |= {name: found[0]} if found else {}
    return files


def _settle_tokenizer(kind: Choice, choices: Choices) -> None:
    if kind.value not in _TOKENIZERS:
        raise InputError(f"{kind} is not known{suggestion(kind.value, _TOKENIZERS) or '; name one with --tokenizer'}")
    is_named = choices.keys() & {"tokenizer", "load_pretrained"}
    if kind.value == "CharacterLevelTokenizer":
        agree(choices, "tokenizer", Choice("char", kind.origin))
    elif kind.value == "NullTokenizer" and "vocab_size" in choices:  # it adds an id for the end of a document
        choices["vocab_size"] = Choice(choices["vocab_size"].value + 1, choices["vocab_size"].origin)
    elif not (is_named or (kind.value == "GPT2BPETokenizer" and "vocab_file" in choices)):
        raise InputError(f"{kind} needs {_TOKENIZERS[kind.value]}")


def _check_cloze(theirs: OtherTrainersSettings, choices: Choices) -> None:
    if "pattern" in choices:
        return
    way_out = "write yours with --pattern and, for classify, --label-words"
    if theirs.pattern_id is not None:
        raise InputError(f"{choices['pattern_id']} names a pattern of GLM's, which megatrain lacks; {way_out}")
    if theirs.cloze_eval and ("task" not in choices or choices["task"].value != "multiple-choice"):
        raise InputError(f"--cloze-eval needs a pattern, and GLM's own are not here; {way_out}")
