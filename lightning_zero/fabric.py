"""The strategy for Lightning Fabric."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl, _Sharded, _validate_keys_for_strict_loading
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lightning_zero.adapters.checkpoints import check_checkpoint_options, refuse_plugin
from lightning_zero.adapters.common import HasSession, explain_out_of_memory, refuse_precision
from lightning_zero.checkpoint.places import PathLike
from lightning_zero.checkpoint.restore import read_on_all_ranks, restore_module, restore_optimizer
from lightning_zero.checkpoint.saver import current_saver
from lightning_zero.checkpoint.stored_tensor import loaded
from lightning_zero.engine.options import Options
from lightning_zero.engine.replicas import Replicas
from lightning_zero.runtime.world import start_world
from lightning_zero.session import Session
from lightning_zero.torch_internals import never_compile


class _Running(nn.Module):
    """Takes the place of `DistributedDataParallel`: it marks where a forward pass starts and ends."""

    def __init__(self, module: nn.Module, session: Session, number: int) -> None:
        super().__init__()
        self.module, self.syncs = module, True
        self.replicas = Replicas(session.world, module)
        self._session, self._number = session, number

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        self.replicas.sync_buffers(again_next_time=trains and self.syncs)
        with _explained(self._session), self._session.computing(f"model {self._number}, training {trains}"):
            return self.module(*args, **kwargs)


@contextmanager
def _explained(session: Session) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        explain_out_of_memory(error, session)
        raise


class _SyncControl(_BackwardSyncControl):
    @contextmanager
    def no_backward_sync(self, module: Any, enabled: bool) -> Iterator[None]:
        earlier, module.syncs = module.syncs, module.syncs and not enabled
        try:
            yield
        finally:
            module.syncs = earlier


class ZeroStrategy(HasSession, DDPStrategy, _Sharded):
    """`lightning_zero.ZeroStrategy`, for Fabric. It takes the same arguments."""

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
        check_checkpoint_options(checkpoint_layout, async_checkpoint)
        if async_checkpoint:
            raise ValueError("Fabric has no end of training at which to finish a save. Drop async_checkpoint.")
        plumbing = accelerator, parallel_devices, cluster_environment, checkpoint_io, precision, process_group_backend
        super().__init__(*plumbing, timeout, start_method)
        self.checkpoint_layout = checkpoint_layout
        self._backward_sync_control = _SyncControl()  # type: ignore[assignment]
        self._running: list[_Running] = []
        self._optimizers: list[Optimizer] = []

    def setup_environment(self) -> None:
        refuse_plugin(self.checkpoint_io)
        refuse_precision(self.precision)
        super().setup_environment()
        if self._session is None:
            world = start_world(self.root_device, self._timeout or default_pg_timeout)
            self._session = Session(world, self.options, rank_zero_warn)

    def module_sharded_context(self) -> AbstractContextManager:
        return self.session.building()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:
        stack = ExitStack()
        stack.enter_context(super().module_init_context(empty_init))
        stack.enter_context(self.module_sharded_context())
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        self.session.shard_alone(module)
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> Any:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizers.append(optimizer)
        self._restart()
        return optimizer

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        self._running.append(_Running(module, self.session, len(self._running)))
        self._optimizers += optimizers
        self._restart()
        return self._running[-1], optimizers, scheduler

    def _restart(self) -> None:
        """One engine serves all models, since one backward pass may run through several."""
        session = self.session
        session.world.meet("setup")
        session.detach()
        session.shard({"": nn.ModuleList(each.module for each in self._running)})
        session.start(self._optimizers, autocast=self.precision.precision.endswith("mixed"), accumulates=True)

    @never_compile
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        session = self.session
        if session.engine is None:
            return super().backward(tensor, module, *args, **kwargs)
        trained = [each for each in self._running if any(p.requires_grad for p in each.parameters())]
        with (
            _explained(session),
            nullcontext() if any(each.syncs for each in trained) else session.accumulating(),
            session.backward(tensor),
        ):
            return super().backward(tensor, module, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        try:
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

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return _unwrapped(module).state_dict()

    def save_checkpoint(
        self,
        path: PathLike,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        refuse_plugin(self.checkpoint_io, storage_options)
        current_saver().save(self._convert_stateful_objects_in_state(state, filter or {}), path, self.checkpoint_layout)

    def load_checkpoint(
        self, path: PathLike, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = read_on_all_ranks(path, weights_only is not False)
        if isinstance(state, nn.Module | Optimizer):
            _restore(state, checkpoint, strict, path)
            return {}
        _validate_keys_for_strict_loading((state or {}).keys(), checkpoint.keys(), strict=strict)
        for name in [name for name in state or () if name in checkpoint]:
            state[name] = _restore(state[name], checkpoint.pop(name), strict, path)
        return loaded(checkpoint)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _Running) else module


def _restore(target: Any, saved: Any, strict: bool, path: PathLike) -> Any:
    """Loads into what has a state, and replaces anything else."""
    if isinstance(target, nn.Module):
        restore_module(_unwrapped(target), saved, strict, path)
    elif isinstance(target, Optimizer):
        restore_optimizer(target, saved, path)
    elif hasattr(target, "load_state_dict"):
        target.load_state_dict(loaded(saved))
    else:
        return loaded(saved)
    return target


ZeroStrategy.register_strategies(STRATEGY_REGISTRY)
