"""How each engine is set up. Peers are tuned as their documentation advises."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from shapes import Shape
from torch import Tensor, nn

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}


@dataclass(frozen=True)
class Engine:
    """Plain PyTorch with fused AdamW. Several ranks each train alone, which gives the cost of compute."""

    @property
    def offloads(self) -> bool:
        return False

    def extensions(self, shape: Shape) -> list[str]:
        """The DeepSpeed op builders that have to compile before a run."""
        return []

    def strategy(self, shape: Shape) -> Strategy:
        return SingleDeviceStrategy(torch.device("cuda", int(os.environ["LOCAL_RANK"])) if shape.on_gpu else "cpu")

    def trainer_options(self, shape: Shape) -> dict[str, Any]:
        return {"devices": 1 if type(self) is Engine else shape.ranks, "precision": shape.precision}

    def build(self, shape: Shape, strategy: Strategy) -> nn.Module:
        return shape.build(strategy.root_device, shape.recompute)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, **ADAMW, fused=True)

    def clip(self, module: pl.LightningModule, optimizer: torch.optim.Optimizer, limit: float) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        nn.utils.clip_grad_norm_(module.parameters(), limit)

    def full_state_dict(self, module: pl.LightningModule) -> dict[str, Any]:
        """A copy of the weights on rank 0's host."""
        if not module.trainer.is_global_zero:
            return {}
        return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}

    def open_checkpoint(self, path: Path) -> dict[str, Tensor]:
        """The whole weights, in one process."""
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)["state_dict"]


@dataclass(frozen=True)
class Ddp(Engine):
    def strategy(self, shape: Shape) -> Strategy:
        return DDPStrategy(gradient_as_bucket_view=True)


@dataclass(frozen=True)
class Zero(Engine):
    """This package, used as its guide says: a plain AdamW and the Trainer's own clipping."""

    options: dict[str, Any] = field(default_factory=dict)
    use_spare: bool = False
    over_network: bool = False  # each rank acts as a host of its own, with one core

    @property
    def offloads(self) -> bool:
        return bool(self.options.get("offload"))

    def strategy(self, shape: Shape) -> Strategy:
        from lightning_zero import ZeroStrategy
        from lightning_zero.runtime import host

        if self.over_network:
            host.identity, host.usable_cores = lambda: os.environ["RANK"], lambda ranks_on_host: 1
        options = dict(self.options)
        if self.use_spare:
            options["gpu_cache"] = int(shape.spare * shape.count_parameters() / shape.ranks)
        return ZeroStrategy(**options, activation_checkpointing=[shape.block] if shape.recompute else None)

    def build(self, shape: Shape, strategy: Strategy) -> nn.Module:
        return shape.build(strategy.root_device)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, **ADAMW)

    def clip(self, module: pl.LightningModule, optimizer: torch.optim.Optimizer, limit: float) -> None:
        module.clip_gradients(optimizer, limit, "norm")

    def full_state_dict(self, module: pl.LightningModule) -> dict[str, Any]:
        from lightning_zero import full_state_dict

        return full_state_dict(module, rank0_only=True)

    def open_checkpoint(self, path: Path) -> dict[str, Tensor]:
        from lightning_zero.cli import main

        if not path.is_dir():
            return super().open_checkpoint(path)
        whole = path.with_suffix(".whole")
        main(["consolidate", "--weights-only", str(path), str(whole)])
        return super().open_checkpoint(whole)


class Fsdp2Strategy(ModelParallelStrategy):
    def model_to_device(self) -> None:
        """`fully_shard` has placed the shards, and moving the model would undo offloading."""


@dataclass(frozen=True)
class Fsdp2(Engine):
    offload: bool = False

    @property
    def offloads(self) -> bool:
        return self.offload

    def strategy(self, shape: Shape) -> Strategy:
        return Fsdp2Strategy(data_parallel_size=shape.ranks, tensor_parallel_size=1)

    def trainer_options(self, shape: Shape) -> dict[str, Any]:
        # The mixed-precision policy does the casting; autocast on top would only add work.
        return {**super().trainer_options(shape), "precision": "32-true"}

    def build(self, shape: Shape, strategy: Strategy) -> nn.Module:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

        assert isinstance(strategy, ModelParallelStrategy)
        options: dict[str, Any] = {"mesh": strategy.device_mesh["data_parallel"]}
        if shape.precision == "bf16-mixed":
            options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        if self.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=shape.on_gpu)
        network = super().build(shape, strategy)
        for block in [module for module in network.modules() if isinstance(module, shape.block)]:
            fully_shard(block, **options)
        fully_shard(network, **options)
        return network

    def clip(self, module: pl.LightningModule, optimizer: torch.optim.Optimizer, limit: float) -> None:
        # On the local shards: it skips DTensor's dispatch, and NCCL cannot reduce an offloaded DTensor's norm.
        shards = [p.grad.to_local() for p in module.parameters()]  # type: ignore[union-attr]
        squares = nn.utils.get_total_norm(shards, foreach=True).square().to(module.trainer.strategy.root_device)
        dist.all_reduce(squares)
        factor = (limit / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        torch._foreach_mul_(shards, factor.to(shards[0].device))

    def full_state_dict(self, module: pl.LightningModule) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        return get_model_state_dict(module, options=StateDictOptions(full_state_dict=True, cpu_offload=True))

    def open_checkpoint(self, path: Path) -> dict[str, Tensor]:
        # What `python -m lightning.pytorch.utilities.consolidate_checkpoint` runs, without writing the result.
        return _load_distributed_checkpoint(path)["state_dict"]
