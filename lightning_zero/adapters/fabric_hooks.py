"""Fabric's strategy hooks, a few lines each, for `lightning.fabric` and `lightning_fabric` alike."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.fabric.strategies import Strategy
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lightning_zero.adapters.common import HasSession, refuse_precision
from lightning_zero.adapters.fabric_checkpoints import FabricCheckpointHooks
from lightning_zero.adapters.fabric_models import Models, SyncControl, Wrapper, explaining_memory
from lightning_zero.adapters.reports import summary
from lightning_zero.engine.options import Options
from lightning_zero.runtime.world import start_world
from lightning_zero.session import Session
from lightning_zero.torch_internals import never_compile


class FabricHooks(HasSession, FabricCheckpointHooks):
    """List it before a package's `DDPStrategy`."""

    _models: Models

    def __init__(
        self,
        stage: int = 3,
        offload: bool | Literal["optimizer"] = False,
        gpu_cache: int | str = 0,
        activation_checkpointing: type[nn.Module] | list[type[nn.Module]] | None = None,
        checkpoint_layout: Literal["file", "sharded"] = "file",
        async_checkpoint: bool = False,
        master_weights: bool = False,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision: Any = None,
    ) -> None:
        self.options = Options.parse(stage, offload, gpu_cache, activation_checkpointing, master_weights)
        self._init_checkpoints(checkpoint_layout, async_checkpoint)
        plumbing = accelerator, parallel_devices, cluster_environment, checkpoint_io, precision, process_group_backend
        super().__init__(*plumbing, timeout, start_method)
        self._backward_sync_control = SyncControl()  # type: ignore[assignment]
        self._summarised = False

    def __getstate__(self) -> dict[str, Any]:
        """A `LightningModule` refers to its Fabric, so copying one copies this."""
        return {name: value for name, value in vars(self).items() if name not in ("_session", "_models")}

    def setup_environment(self) -> None:
        refuse_precision(self.precision)
        super().setup_environment()
        if self._session is None:
            world = start_world(self.root_device, self._timeout or default_pg_timeout)
            self._session = Session(world, self.options, rank_zero_warn)
            self._models = Models(self._session, autocast=self.precision.precision.endswith("mixed"))

    def module_sharded_context(self) -> AbstractContextManager:
        return self.session.building()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:
        """It always initialises: code for FSDP and DeepSpeed passes `empty_init=True`, and then trains from scratch."""
        stack = ExitStack()
        stack.enter_context(super().module_init_context(empty_init=False))
        stack.enter_context(self.module_sharded_context())
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        self.session.shard_alone(module)
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._models.add([], [optimizer])
        return optimizer

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        wrapper = Wrapper(module, self.session)
        self._models.add([wrapper], optimizers)
        return wrapper, optimizers, scheduler

    @never_compile
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        session = self.session
        if session.engine is None:
            return super().backward(tensor, module, *args, **kwargs)
        if not self._summarised:
            self._summarised = True
            rank_zero_info(summary(session.engine))
        with (
            explaining_memory(session),
            session.accumulating() if self._models.are_accumulating() else nullcontext(),
            session.backward(tensor),
        ):
            return super().backward(tensor, module, *args, **kwargs)

    # Fabric forbids `autograd.grad`, and so gradient penalties, once it sees an override. The engine needs no such ban.
    backward.__wrapped__ = Strategy.backward  # type: ignore[attr-defined]

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        try:
            with explaining_memory(self.session):
                return super().optimizer_step(optimizer, **kwargs)
        finally:
            self.session.abandon_step()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    def all_reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._meet("`all_reduce`")
        return super().all_reduce(tensor, *args, **kwargs)

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._meet("`all_gather`")
        return super().all_gather(tensor, *args, **kwargs)
