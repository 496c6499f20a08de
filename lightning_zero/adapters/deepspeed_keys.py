"""What each key of a DeepSpeed config, and each argument of `DeepSpeedStrategy`, means here. Nested keys are dotted."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import optim

ZERO = "zero_optimization"


def _under(section: str, names: str) -> set[str]:
    return {f"{section}.{name}" for name in names.split()}


_STAGE_3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
    "module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
)
_BUFFERS = "nvme_path buffer_count pin_memory"
_BF16_TUNING = "immediate_grad_update check_grad_overflow check_overflow"

# Keys, and whole sections, that change only DeepSpeed's speed, buffers or reports.
TUNING = {
    *("train_micro_batch_size_per_gpu", "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_allgather", "disable_python_gc"),
    *("prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "graph_harvesting", "log_level"),
    *("communication_data_type", "seq_parallel_communication_data_type", "use_data_before_expert_parallelism"),
    *("managed_gradient_accumulation", "vocabulary_size", "aio", "checkpoint", "timers", "comms_logger"),
    *("flops_profiler", "autotuning", "tensorboard", "wandb", "comet", "csv_monitor", "nebula", "datastates"),
    *_under(ZERO, _STAGE_3),
    *_under(ZERO, " ".join(f"stage3_{name}" for name in _STAGE_3.split())),
    *_under(
        ZERO,
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
        "allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step sub_group_size "
        "load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 "
        "round_robin_gradients parameter_alignment zero_hpz_partition_size memory_efficient_linear leaf_module reflow "
        "pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks "
        "save_muon_momentum_buffer_in_memory mics_shard_size mics_hierarchical_params_gather",
    ),
    *_under(f"{ZERO}.offload_param", f"{_BUFFERS} buffer_size max_in_cpu"),
    *_under(f"{ZERO}.offload_optimizer", f"{_BUFFERS} pipeline_read pipeline_write fast_init"),
    *_under(f"{ZERO}.offload_optimizer", "super_offload cpuadam_cores_perc"),
    *_under("activation_checkpointing", "partition_activations contiguous_memory_optimization number_checkpoints"),
    *_under("activation_checkpointing", "synchronize_checkpoint_boundary profile"),
    *_under("fp16", "auto_cast hysteresis consecutive_hysteresis min_loss_scale"),
    *_under("bf16", _BF16_TUNING),
    *_under("torch_autocast", "dtype lower_precision_safe_modules"),
    "data_types.grad_accum_dtype",
}


# DeepSpeed's "Adam" decouples weight decay unless it is told not to. AdamW is the nearest to its 1-bit Adams.
_OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    **{each.__name__.lower(): each for each in (optim.SGD, optim.Adagrad, optim.RMSprop)},
    **dict.fromkeys(("adam", "adamw", "onebitadam", "zerooneadam"), optim.AdamW),
}


class Refused(NamedTuple):
    """A key that is refused unless it is off, "auto", or has its `harmless` value. `{}` stands for the value."""

    fix: str | Callable[[Any], str]
    harmless: Any = None


def _optimizer_line(section: dict[str, Any]) -> str:
    name, options = str(section.get("type")), dict(section.get("params") or {})
    if name.lower() not in _OPTIMIZERS:
        return f"return an equivalent of {name} from configure_optimizers"
    optimizer = _OPTIMIZERS[name.lower()]
    if name.lower() == "adam" and not options.get("adam_w_mode", True):
        optimizer = optim.Adam
    if optimizer is optim.AdamW:
        options.setdefault("weight_decay", 0)  # DeepSpeed's default, and not torch's
    arguments = "".join(
        f", {key}={'...' if value == 'auto' else repr(value)}"
        for key, value in options.items()
        if key in inspect.signature(optimizer).parameters
    )
    return f"return torch.optim.{optimizer.__name__}(self.parameters(){arguments}) from configure_optimizers"


def _scheduler_line(section: dict[str, Any]) -> str:
    return (
        f"build a torch scheduler like {section.get('type')} in configure_optimizers, and return "
        '{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}'
    )


def _scaler(argument: str) -> str:
    return f'write Trainer(plugins=MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler({argument})))'


_UNSUPPORTED = Refused("ZeroStrategy has nothing like it")
_NO_MASTERS = Refused('pass master_weights=False, and write Trainer(precision="bf16-true")')
_OWN_DTYPES = "set dtypes with Trainer(precision=...), or on the modules in configure_model"

REFUSED = {
    "optimizer": Refused(_optimizer_line),
    "scheduler": Refused(_scheduler_line),
    "gradient_clipping": Refused("write Trainer(gradient_clip_val={})"),
    "gradient_accumulation_steps": Refused("write Trainer(accumulate_grad_batches={})", 1),
    "train_batch_size": Refused("write Trainer(accumulate_grad_batches={} // (batch_size * devices * num_nodes))"),
    "gradient_allreduce_op": Refused("multiply the loss by self.trainer.world_size", "mean"),
    "dataloader_drop_last": Refused("write DataLoader(..., drop_last=True)"),
    "deterministic_mode": Refused("write Trainer(deterministic=True)"),
    "fp16.enabled": Refused('write Trainer(precision="16-mixed")'),
    "fp16.loss_scale": Refused(_scaler("init_scale={}, growth_interval=2**30")),
    "fp16.initial_scale_power": Refused(_scaler("init_scale=2**{}"), 16),
    "fp16.loss_scale_window": Refused(_scaler("growth_interval={}"), 1000),
    "fp16.fp16_master_weights_and_grads": _NO_MASTERS,
    "bf16.enabled": Refused('write Trainer(precision="bf16-true")'),
    "bf16.bf16_master_weights_and_grads": _NO_MASTERS,
    "bf16.bf16_optimizer_states": _NO_MASTERS,
    "torch_autocast.enabled": Refused('write Trainer(precision="bf16-mixed"), or "16-mixed" for float16'),
    "amp": Refused('write Trainer(precision="16-mixed")'),
    **dict.fromkeys(_under("data_types", "param_dtype buffer_dtype keep_in_fp32_modules"), Refused(_OWN_DTYPES)),
    "compile": Refused("call torch.compile on the model"),
    "activation_checkpointing.cpu_checkpointing": Refused(
        "pass activation_checkpointing=[Block], and run the model under torch.autograd.graph.save_on_cpu()"
    ),
    f"{ZERO}.offload_optimizer.ratio": Refused('pass gpu_cache="auto", or a size, to keep state on the GPU', 1),
    f"{ZERO}.zenflow": Refused('pass gpu_cache="auto": updates here overlap with compute, and none is delayed'),
    **dict.fromkeys(
        {
            *_under(ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
            *(f"{ZERO}.zeropp_loco_param", "tensor_parallel", "expert_parallel", "pipeline", "hybrid_engine"),
            *("data_efficiency", "curriculum_learning", "progressive_layer_drop", "sparse_attention", "elasticity"),
            *("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
        },
        _UNSUPPORTED,
    ),
    "sequence_parallel_size": _UNSUPPORTED._replace(harmless=1),
}

# `DeepSpeedStrategy` builds a config from these arguments, and disregards them when it is given one.
CONFIG_FLAGS = {
    *(ZERO, "stage", "offload_optimizer", "offload_parameters", "offload_params_device", "offload_optimizer_device"),
    "cpu_checkpointing",
}
TUNING_FLAGS = {
    *("nvme_path", "params_buffer_count", "params_buffer_size", "max_in_cpu", "optimizer_buffer_count", "pin_memory"),
    *("block_size", "queue_depth", "single_submit", "overlap_events", "thread_count", "sub_group_size"),
    *("contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter", "allgather_bucket_size"),
    *("reduce_bucket_size", "zero_allow_untested_optimizer", "logging_batch_size_per_gpu", "logging_level"),
    *("partition_activations", "contiguous_memory_optimization", "synchronize_checkpoint_boundary"),
    *("load_full_weights", "hysteresis", "min_loss_scale", "remote_device"),
}
REFUSED_FLAGS = {
    **{name: REFUSED[f"fp16.{name}"] for name in ("loss_scale", "initial_scale_power", "loss_scale_window")},
    "cpu_checkpointing": REFUSED["activation_checkpointing.cpu_checkpointing"],
    "exclude_frozen_parameters": Refused(
        'delete those keys from checkpoint["state_dict"] in on_save_checkpoint, and set self.strict_loading = False'
    ),
}
# The constructor takes these as they are.
PASSED_FLAGS = {
    *("accelerator", "parallel_devices", "cluster_environment", "precision_plugin", "process_group_backend", "timeout"),
    *("gpu_cache", "activation_checkpointing", "checkpoint_layout", "async_checkpoint", "master_weights"),
    *("start_method", "precision"),
}
