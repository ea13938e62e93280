"""Every key that a DeepSpeed config may hold, by section. They are listed here so that no check needs DeepSpeed."""

from collections.abc import Mapping
from typing import Any

from megatrain.errors import InputError, suggestion

# megatrain runs none of these, and checks only that each says whether it is on.
_SWITCHES = (
    *("amp", "curriculum_learning", "data_efficiency", "progressive_layer_drop", "quantize_training"),
    *("hybrid_engine", "elasticity", "eigenvalue", "autotuning", "nebula"),
)
_WITH_OR_WITHOUT_STAGE3 = """
    prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential
    """
_BF16 = "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
_NAMES = {
    "": f"""
        train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer
        scheduler zero_optimization fp16 bf16 bfloat16 torch_autocast data_types compile timers communication_data_type
        seq_parallel_communication_data_type prescale_gradients gradient_predivide_factor gradient_allreduce_op
        sparse_gradients disable_allgather disable_python_gc deterministic_mode managed_gradient_accumulation
        flops_profiler comms_logger tensorboard wandb csv_monitor comet steps_per_print wall_clock_breakdown
        memory_breakdown dump_state log_level activation_checkpointing zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer aio checkpoint datastates_ckpt pipeline tensor_parallel expert_parallel
        sequence_parallel_size data_parallel_size use_data_before_expert_parallelism dataloader_drop_last
        vocabulary_size graph_harvesting sparse_attention compression_training weight_quantization {" ".join(_SWITCHES)}
        """,
    "optimizer": "type params legacy_fusion",
    "optimizer.params": """
        lr betas eps weight_decay adam_w_mode max_grad_norm bias_correction amsgrad torch_adam fp32_optimizer_states
        set_grad_none foreach
        """,
    "scheduler": "type params",
    "scheduler.params": """
        warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps warmup_min_ratio cos_min_ratio
        last_batch_iteration
        """,
    "zero_optimization": f"""
        stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce overlap_comm
        allgather_partitions allgather_bucket_size compute_grad_norm retain_gpu_grad_partition_until_step
        load_from_fp32_weights elastic_checkpoint offload_param offload_optimizer zenflow reflow sub_group_size
        cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory ignore_unused_parameters
        legacy_stage1 round_robin_gradients parameter_alignment zero_hpz_partition_size zero_quantized_weights
        zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param mics_shard_size
        mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory leaf_module
        {" ".join(f"{name} stage3_{name}" for name in _WITH_OR_WITHOUT_STAGE3.split())}
        """,
    "zero_optimization.offload_param": "device nvme_path buffer_count buffer_size max_in_cpu pin_memory",
    "zero_optimization.offload_optimizer": """
        device nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio super_offload
        cpuadam_cores_perc
        """,
    "zero_optimization.leaf_module": "classes names name_suffixes",
    "fp16": """
        enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale fp16_master_weights_and_grads
        """,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "torch_autocast": "enabled dtype lower_precision_safe_modules",
    "data_types": "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
    "compile": """
        enabled disable backend kwargs deepcompile autoep_non_moe free_activation free_activation_threshold
        offload_activation offload_activation_pin_memory offload_opt_states double_buffer symmetric_memory debug_log
        offload_parameters sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather
        keep_int_input_tensors keep_all_input_tensors passes
        """,
    "timers": "throughput",
    "timers.throughput": "enabled synchronized",
    "flops_profiler": "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file",
    "comms_logger": "enabled prof_all prof_ops verbose debug",
    "tensorboard": "enabled output_path job_name",
    "csv_monitor": "enabled output_path job_name",
    "wandb": "enabled group team project",
    "comet": "enabled samples_log_interval project workspace api_key experiment_name experiment_key online mode",
    "activation_checkpointing": """
        partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints
        synchronize_checkpoint_boundary profile
        """,
    "aio": "block_size queue_depth thread_count intra_op_parallelism single_submit overlap_events use_gds",
    "checkpoint": "tag_validation load_universal use_node_local_storage parallel_write checkpoint_serialization writer",
    "checkpoint.parallel_write": "pipeline_stage",
    "checkpoint.writer": "type io_buffer_size io_buffer_double io_multiplier show_statistics data_parallel decoupled",
    "pipeline": """
        stages partition seed_layers activation_checkpoint_interval pipe_partitioned grad_partitioned use_reentrant
        """,
    "tensor_parallel": """
        autotp_size dtype tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding tp
        tensor_parallel injection_policy_tuple partition_config preset_model keep_module_on_host kernel_inject
        replace_with_kernel_inject
        """,
}
KEYS = {section: names.split() for section, names in _NAMES.items()}


def check_spelling(keys: Mapping[str, Any], name: str, section: str = "") -> None:
    """Refuse the first key that DeepSpeed does not have, in this section or in one below it."""
    for key, value in keys.items():
        whole = f"{section}.{key}" if section else str(key)
        if key not in KEYS[section]:
            raise InputError(f'"{whole}" in {name} is not a key of DeepSpeed{_way_out(str(key), section)}')
        if not isinstance(value, Mapping):
            continue
        if whole in KEYS:
            check_spelling(value, name, whole)
        elif whole in _SWITCHES and value and "enabled" not in value:
            raise InputError(f'"{whole}" in {name} has no key "enabled"; add it, or remove the section')


def _way_out(key: str, section: str) -> str:
    homes = [f'in "{other}"' if other else "at the top level" for other, keys in KEYS.items() if key in keys]
    if len(homes) == 1:
        return f" there; it belongs {homes[0]}"
    usual_name = "lr" if key.lower() == "learning_rate" else key.lower()
    return suggestion(usual_name, KEYS[section]) or "; remove it"
