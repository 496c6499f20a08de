"""DeepSpeed's ZeRO stages, offload and Reflow, on GPUs and on CPU ranks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from engines import ADAMW, Engine
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from shapes import Shape
from torch import Tensor, nn

# The default of 5e8 elements holds much of these models, so little would be reduced or offloaded during backward.
BUCKET_ELEMENTS = 50_000_000


class PortableDeepSpeedStrategy(DeepSpeedStrategy):
    def __init__(self, config: dict[str, Any], shape: Shape) -> None:
        # DeepSpeed reads a rank from the device's index, so CPU devices are numbered too.
        devices = [torch.device(shape.accelerator, rank) for rank in range(shape.ranks)]
        super().__init__(config=config, parallel_devices=devices)
        self.shard_while_building = not shape.from_transformers

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # skips the check for CUDA

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        # transformers fills its weights after the constructors return, when `zero.Init` has already emptied them.
        return super().model_sharded_context() if self.shard_while_building else nullcontext()


@dataclass(frozen=True)
class DeepSpeed(Engine):
    stage: int = 3
    offload_optimizer: bool = False
    offload_parameters: bool = False
    reflow: bool = False
    use_spare: bool = False

    @property
    def offloads(self) -> bool:
        return self.offload_optimizer

    def extensions(self, shape: Shape) -> list[str]:
        needed = {
            "ShareMemCommBuilder": not shape.on_gpu,
            "CPUAdamBuilder": self.offload_optimizer and not self.reflow,
            "ReflowCPUAdamBuilder": self.reflow,
        }
        return [builder for builder, is_needed in needed.items() if is_needed]

    def strategy(self, shape: Shape) -> Strategy:
        host = {"device": "cpu", "pin_memory": shape.on_gpu}
        zero: dict[str, Any] = {
            "stage": self.stage,
            "overlap_comm": shape.on_gpu,
            "contiguous_gradients": True,
            "reduce_bucket_size": BUCKET_ELEMENTS,
        }
        if self.offload_optimizer:
            zero["offload_optimizer"] = dict(host)
        if self.offload_parameters:
            zero["offload_param"] = dict(host)
        if self.reflow:
            zero["reflow"] = {}
        if self.use_spare:
            # The GPU holds 2 bytes of every parameter, and 16 more of those that it updates, in whole sub-groups.
            zero["offload_optimizer"]["ratio"] = 1 - min(max((shape.spare - 2) / 16, 0), 1)
            zero["sub_group_size"] = shape.count_parameters() // (16 * shape.ranks)
        config = {
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "train_micro_batch_size_per_gpu": shape.rows,
            "timers": {"throughput": {"enabled": False}},  # it synchronises the device on every step
        }
        return PortableDeepSpeedStrategy(config, shape)

    def build(self, shape: Shape, strategy: Strategy) -> nn.Module:
        from deepspeed.utils import set_z3_leaf_modules

        network = super().build(shape, strategy)
        if self.stage == 3 and not shape.on_gpu:
            # One gather a block, as FSDP2 has. Over gloo, a gather for each layer costs more than the layer.
            set_z3_leaf_modules(network, [shape.block])
        return network

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        from deepspeed.ops.adam import DeepSpeedCPUAdam
        from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam

        if not self.offload_optimizer:
            return super().optimizer(parameters)
        return (ReflowCPUAdam if self.reflow else DeepSpeedCPUAdam)(parameters, **ADAMW, adamw_mode=True)

    def clip(self, module: pl.LightningModule, optimizer: torch.optim.Optimizer, limit: float) -> None:
        """Lightning hands `gradient_clip_val` to DeepSpeed, which clips inside its step."""

    def full_state_dict(self, module: pl.LightningModule) -> dict[str, Any]:
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(list(module.parameters())):
            return super().full_state_dict(module)

    def open_checkpoint(self, path: Path) -> dict[str, Tensor]:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        return get_fp32_state_dict_from_zero_checkpoint(str(path))
