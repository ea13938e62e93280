"""The flags of Megatron-DeepSpeed and GLM that are not megatrain's own."""

from dataclasses import dataclass

from megatrain.config.options import option

# They pick a kernel or a way to communicate, or ask for what is always done here.
WITHOUT_EFFECT = frozenset(
    """
    attention_softmax_in_fp32 checkpoint_in_cpu checkpoint_num_layers contigious_checkpointing cpu_torch_adam ddp_impl
    deepspeed_activation_checkpointing distribute_saved_activations distributed_backend ds_fused_adam eval_batch_size
    local_rank log_batch_size_to_tensorboard log_memory_to_tensorboard log_throughput log_timers_to_tensorboard
    log_validation_ppl_to_tensorboard make_vocab_size_divisible_by mmap_warmup muon_nesterov muon_no_split_qkv
    muon_use_nesterov no_async_tensor_model_parallel_allreduce no_bias_dropout_fusion no_bias_gelu_fusion
    no_bias_swiglu_fusion no_gradient_accumulation_fusion no_lazy_loader no_load_rng no_masked_softmax_fusion
    no_persist_layer_norm no_query_key_layer_scaling no_rope_fusion no_save_rng no_scatter_gather_tensors_in_pipeline
    openai_gelu overlap_grad_reduce overlap_param_gather override_lr_scheduler override_opt_param_scheduler overwrite
    partition_activations recompute_method recompute_num_layers resume_dataloader sequence_parallel
    synchronize_each_layer tensorboard_log_interval tensorboard_queue_size timing_log_level timing_log_option
    transformer_impl use_cpu_initialization use_flash_attn use_flash_attn_builder use_flash_attn_triton
    use_flash_attn_v1 use_flash_attn_v2 use_mcore_models use_pin_memory use_tutel
    """.split()  # noqa: SIM905 (a list would take a line for each)
)

# Each with the way out.
LACKED = {
    **dict.fromkeys(
        [
            *("apply_residual_connection_post_layernorm", "apply_layernorm_1p", "embed_layernorm"),
            *("fp32_residual_connection", "init_method_xavier_uniform", "sandwich_ln", "encoder_decoder"),
        ],
        "remove it, or bring a model of your own with --model FILE.py:NAME",
    ),
    **dict.fromkeys(
        ["random_ltd", "data_efficiency_curriculum_learning", "random_position", "no_shuffle_block", "masked_lm"],
        "remove it",
    ),
    **dict.fromkeys(["short_seq_prob", "single_span_prob", "fp16_lm_cross_entropy", "fp8_hybrid"], "remove it"),
    **dict.fromkeys(["start_weight_decay", "end_weight_decay"], "use one --weight-decay"),
    "cpu_optimizer": "use --deepspeed_config ds_configs/zero2_offload.json",
    "no_save_optim": "remove it; best/ holds no optimizer state",
    "num_layers_per_virtual_pipeline_stage": "remove it, and give the pipeline more passes instead",
    "test_data_path": "score that file with `megatrain evaluate`",
    "transformer_xl": "use --model glm with --mem-length",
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
    data_dir: str | None = option(None, "A folder with files named train, dev or val, and test.", metavar="DIR")
    train_data_path: tuple[str, ...] = option((), "--data-path, with all of it for training.", metavar="[W] P")
    valid_data_path: tuple[str, ...] = option((), "--valid-data.", metavar="P")
    data_impl: str | None = option(None, "Only the memory-mapped format is read.", choices=["mmap", "infer"])
    tokenizer_type: str | None = option(None, "The kind, whose files other flags must name.", metavar="T")
    tokenizer_model_type: str | None = option(None, "--tokenizer.", metavar="NAME")
    cloze_eval: bool = option(False, "Checks that the task fills a blank: multiple-choice, or one with a --pattern.")
    pattern_id: int | None = option(None, "GLM's own patterns are not here, so it needs a --pattern.", least=0)
    pipeline_parallel: bool = option(True, "--no-pipeline-parallel is one stage.")
    accumulate_allreduce_grads_in_fp32: bool = option(False, "Also reduce gradients in fp32. They always add up in it.")
    use_distributed_optimizer: bool = option(False, "--zero-stage 1.")
    recompute_activations: bool = option(False, "--recompute-granularity selective.")
    position_embedding_type: str | None = option(None, "Rotary or not.", choices=["learned_absolute", "rope"])
    use_rope_scaling: bool = option(False, "Slow the low rotary frequencies, as Llama 3.1 does.")
    rotary_percent: float = option(1.0, "Only whole heads are rotated.", choices=[1.0])
    group_query_attention: bool = option(False, "Use --num-query-groups.")
    num_query_groups: int = option(1, "--num-key-value-heads, with that flag.", least=1)
