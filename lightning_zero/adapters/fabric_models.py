"""The models and optimizers that Fabric has set up. One engine serves all, since a backward pass may cross several."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_zero.adapters.reports import explain_out_of_memory
from lightning_zero.engine.replicas import Replicas
from lightning_zero.session import Session


class Wrapper(nn.Module):
    """Takes the place of `DistributedDataParallel`: it marks where a forward pass starts and ends."""

    def __init__(self, module: nn.Module, session: Session) -> None:
        super().__init__()
        self.module, self.syncs = module, True
        self._replicas = Replicas(session.world, module)
        self._session, self._name = session, f"model {id(module)}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled()
        self._replicas.sync_buffers(again_next_time=trains and self.syncs)
        with explaining_memory(self._session), self._session.computing(f"{self._name}, training {trains}"):
            return self.module(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError(
            "A model that has been set up cannot be copied. Write `copy.deepcopy(model.module)`, "
            "and pass the copy to `fabric.setup` to shard it."
        )


def unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Wrapper) else module


@contextmanager
def explaining_memory(session: Session) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        explain_out_of_memory(error, session)
        raise


class _Model(NamedTuple):
    module: nn.Module
    wrapper: weakref.ref[Wrapper]


class Models:
    def __init__(self, session: Session, autocast: bool) -> None:
        self._session, self._autocast = session, autocast
        self._models: list[_Model] = []
        self._optimizers: list[Optimizer] = []

    def add(self, wrappers: Sequence[Wrapper], optimizers: Sequence[Optimizer]) -> None:
        """Collective."""
        self._models += [_Model(each.module, weakref.ref(each)) for each in wrappers]
        self._optimizers += optimizers
        self._forget_discarded()
        self._session.detach()
        self._session.shard({"": nn.ModuleList(each.module for each in self._models)})
        self._session.start(self._optimizers, autocast=self._autocast, accumulates=True)

    def _forget_discarded(self) -> None:
        """Otherwise a loop over folds or trials would hold every model. Ranks collect garbage at different times."""
        reports = self._session.world.exchange([each.wrapper() is not None for each in self._models], "setup")
        earlier = self._parameter_ids()
        self._models = [each for each, *in_use in zip(self._models, *reports, strict=True) if any(in_use)]
        discarded = earlier - self._parameter_ids()
        self._optimizers = [
            optimizer
            for optimizer in self._optimizers
            if any(id(each) not in discarded for group in optimizer.param_groups for each in group["params"])
        ]

    def _parameter_ids(self) -> set[int]:
        return {id(parameter) for each in self._models for parameter in each.module.parameters()}

    def are_accumulating(self) -> bool:
        """Whether `no_backward_sync` covers every model that trains."""
        wrappers = [wrapper for each in self._models if (wrapper := each.wrapper()) is not None]
        trained = [each for each in wrappers if any(parameter.requires_grad for parameter in each.parameters())]
        return bool(trained) and not any(each.syncs for each in trained)


class SyncControl:
    """What Fabric's `no_backward_sync` calls."""

    @contextmanager
    def no_backward_sync(self, module: Wrapper, enabled: bool) -> Iterator[None]:
        earlier, module.syncs = module.syncs, module.syncs and not enabled
        try:
            yield
        finally:
            module.syncs = earlier
