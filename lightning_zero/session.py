"""One run of a model under ZeRO, from building it to handing it back. Each adapter is a thin layer over this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero.engine.aliases import tied_by_assignment
from lightning_zero.engine.engine import Engine, Workload
from lightning_zero.engine.memory import BuildWatch
from lightning_zero.engine.options import Offload, Options
from lightning_zero.engine.recompute import start_recomputing, stop_recomputing
from lightning_zero.engine.sweep import leaving_out_uneven, named_parameters, sweep
from lightning_zero.optim.binding import Binding, report_state_on, steppers
from lightning_zero.optim.recipes import count_moments
from lightning_zero.optim.updates import Updater
from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.world import World
from lightning_zero.sharding import handover, pointers, shard
from lightning_zero.sharding.adoption import report_device
from lightning_zero.sharding.init_context import sharded_init
from lightning_zero.sharding.tensor import ShardedTensor


class Session:
    def __init__(
        self,
        world: World,
        options: Options,
        report: Callable[[str], None],
        is_collective: Callable[[], bool] = lambda: True,
    ) -> None:
        """`report` tells the user of something slow. `is_collective` is asked of each bare `loss.backward()`."""
        self._is_collective = is_collective
        self.world, self.options, self._report = world, options, report
        self.engine: Engine | None = None
        self._modules: Mapping[str, nn.Module] = {}
        self._given: list[Any] = []  # the user's optimizers, which may wrap others
        self._optimizers: list[Optimizer] = []
        self._bindings: list[Binding] = []
        self._workload = Workload()
        self._attached = ExitStack()
        self._closed_engine: Engine | None = None
        self._known: set[int] = set()
        self._may_have_changed = False
        shard.prepare(world)
        handover.guard()

    @property
    def _place(self) -> torch.device:
        """Where new slices go."""
        return self.world.device.target if self.options.offload is Offload.NOTHING else HOST

    def building(self) -> AbstractContextManager:
        return sharded_init(self.world, self._place, BuildWatch(self.world))

    def shard(self, modules: Mapping[str, nn.Module]) -> None:
        """Collective. The first module is the model; the others hold copies of its weights, such as averages."""
        self._modules = modules
        sweep(self.world, modules, self._place)

    def shard_alone(self, module: nn.Module) -> None:
        """Collective. Lets a module go to the device without being there whole, before it is given to `shard`."""
        sweep(self.world, {"": module}, self._place)

    @contextmanager
    def making_optimizers(self) -> Iterator[None]:
        self.world.making_optimizers = True
        try:
            yield
        finally:
            self.world.making_optimizers = False

    def start(self, optimizers: Sequence[Any], autocast: bool, accumulates: bool) -> None:
        """Collective. Builds the engine for the modules given to `shard`."""
        self._given, self._optimizers = list(optimizers), steppers(optimizers)
        self._workload = Workload(autocast=autocast, accumulates=accumulates)
        self._attach()
        assert self.engine is not None
        with self.world.present():
            self.world.meet("rank 0's buffers")
            self.engine.replicas.broadcast_parameters()
            self.engine.replicas.broadcast_buffers()

    def _attach(self) -> None:
        world, stack, model = self.world, self._attached, next(iter(self._modules.values()))
        parameters = {
            name: each for name, each in named_parameters(self._modules).items() if type(each) is ShardedTensor
        }
        recomputed = start_recomputing(model, self.options.recomputed)
        stack.callback(stop_recomputing, recomputed)
        self._workload.recomputed_bytes = max(
            (sum(p.nbytes for p in each.parameters()) for each in recomputed), default=0
        )
        self._workload.moments = {
            id(parameter): (number, count_moments(optimizer, group))
            for number, optimizer in enumerate(self._optimizers)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        with world.lockstep("setting up the engine"):
            self.engine = Engine(world, self.options, model, parameters, self._workload, self._report)
        stack.callback(self.engine.close)
        self.engine.backward.is_collective = self._is_collective
        updater = Updater(world)
        stack.callback(updater.close)
        self._bindings = [Binding(optimizer, self.engine, updater) for optimizer in self._optimizers]
        for binding in self._bindings:
            stack.callback(binding.close)
        stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._note_change))
        stack.enter_context(nn.modules.module.register_module_module_registration_hook(self._note_change))
        ShardedTensor.on_plain_parameter.append(self._note_change)
        stack.callback(ShardedTensor.on_plain_parameter.remove, self._note_change)
        self._known = {id(each) for each in named_parameters(self._modules).values()}

    def _note_change(self, *_: Any) -> None:
        self._may_have_changed = True

    def _has_changed(self) -> bool:
        """Whether parameters were added, replaced or reshaped since the engine was built."""
        if not self._may_have_changed or self.engine is None:
            return False
        self._may_have_changed = False
        current = {id(each): each for each in named_parameters(self._modules).values()}
        if tied_by_assignment(current.values()):
            return True
        return not self.engine.is_intact() or not current.keys() <= self._known

    def _rebuild(self) -> None:
        assert self.engine is not None
        accumulating = self.engine.backward.accumulating
        self.detach()
        with leaving_out_uneven(self.world, next(iter(self._modules.values()))):
            self.shard(self._modules)
            for module in self._modules.values():
                module.to(self.world.device.target)
            self._attach()
        self.engine.backward.accumulating = accumulating

    def prepare_step(
        self, find_modules: Callable[[], Mapping[str, nn.Module]] | None = None, optimizers: list[Any] | None = None
    ) -> None:
        """Collective, before each training step and outside `optimizer.step`. `find_modules` finds later copies."""
        if self._may_have_changed and find_modules is not None:
            self._modules = find_modules()
        changed = self._has_changed()
        if optimizers is not None and optimizers != self._given:
            self._given, self._optimizers, changed = list(optimizers), steppers(optimizers), True
        if any(self.world.meet("a training batch", changed)):
            self._rebuild()

    @contextmanager
    def computing(self, kind: str | None = None) -> Iterator[None]:
        """Brackets user code that runs the model. Passes of one `kind` are expected to resemble each other."""
        assert self.engine is not None
        if kind is not None:
            self.engine.begin_pass(kind)
        earlier, self.world.computing = self.world.computing, True
        try:
            yield
        finally:
            self.world.computing = earlier
            self.engine.backward.hook_casts()

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        assert self.engine is not None
        self.engine.backward.watch(loss)
        with self.computing():
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        assert self.engine is not None
        self.engine.backward.accumulating = True
        try:
            yield
        finally:
            self.engine.backward.accumulating = False

    def abandon_step(self) -> None:
        for binding in self._bindings:
            binding.abandon_step()

    def _detach(self) -> None:
        self._attached.close()
        pointers.release()
        self._bindings = []
        if self.engine is not None:
            self._closed_engine, self.engine = self.engine, None

    def detach(self) -> None:
        """Ends the engine, once no rank needs it, so that another can be started."""
        self._detach()
        self._release()

    def _release(self) -> None:
        if self._closed_engine is not None:
            self._closed_engine.release()
            self._closed_engine = None

    def stop(self, together: bool) -> None:
        """Leaves the model sharded on the CPU, where DDP would leave it whole. It starts no collective.

        Unless all ranks are known to have finished, what a slower one might ask for is kept.
        """
        self._detach()
        if together:
            self._release()
        else:
            self.world.kept_for_others = self._closed_engine
        for parameter in named_parameters(self._modules).values():
            if isinstance(parameter, ShardedTensor):
                _to_host(parameter)
        for optimizer in self._optimizers:
            report_state_on(optimizer, HOST)
        self._modules, self._given, self._optimizers = {}, [], []


def _to_host(parameter: ShardedTensor) -> None:
    if parameter.shard.slice is not None:
        parameter.shard.slice = parameter.shard.slice.to(HOST)
    report_device(parameter, HOST)
