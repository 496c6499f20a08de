"""Takes each gradient from autograd, has full units reduced while backward goes on, and then sets `.grad`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lightning_zero import torch_internals as internals
from lightning_zero.engine.gradients import Gradients, Ledger
from lightning_zero.engine.reduction import Reducer
from lightning_zero.engine.replicas import Replicas
from lightning_zero.runtime.agreement import Demand
from lightning_zero.runtime.world import World
from lightning_zero.sharding.tensor import ACCUMULATION_HOOKS, ShardedTensor

# Whole gradients that may wait, in units: for members that have yet to arrive, and for the other ranks.
_INCOMPLETE_UNITS, _UNAGREED_UNITS = 3, 2


class _Pending:
    """A unit's whole gradients, from their arrival to their reduction."""

    def __init__(self, slab: Gradients) -> None:
        self.tensors: list[Tensor | None] = [None] * len(slab.unit.parameters)
        self.missing = sum(parameter.requires_grad for parameter in slab.unit.parameters)


class Backward:
    def __init__(self, world: World, ledger: Ledger, replicas: Replicas, reduces_every_pass: bool) -> None:
        self.accumulating = False  # more backward passes will follow before the next step
        self.is_collective: Callable[[], bool] = lambda: True  # asked of a pass that nobody has had us `watch`
        self.on_begin: Callable[[], None] = lambda: None
        self._world, self._ledger, self._replicas = world, ledger, replicas
        self._reduces_every_pass = reduces_every_pass
        trained = (each for slab in ledger.slabs for each in slab.unit.parameters if each.requires_grad)
        self._reducer = Reducer(world, sum(each.nbytes for each in trained))
        self._is_shared = internals.shared_gradient_test()
        self._id = world.register(self)
        self._accumulators: dict[int, tuple[Node, Gradients, int]] = {}
        self._handles: list[Any] = []
        self._made_by_autograd: set[int] = set()  # whose whole gradients may share memory with each other only
        self.reset()
        for slab in ledger.slabs:
            for index, parameter in enumerate(slab.unit.parameters):
                self._hook(slab, index, parameter)

    def reset(self) -> None:
        self._running: Callable[[], object] = lambda: None  # the callback that autograd holds while a pass runs
        self._casts: list[tuple[ShardedTensor, ShardedTensor]] = []
        self._pending: dict[Gradients, _Pending] = {}
        self._incomplete: list[Gradients] = []
        self._ready: list[Gradients] = []
        self._kept_local: list[Tensor] = []  # at stage 1, between steps, autograd accumulates as it always does
        self._assigned: list[tuple[Tensor, Callable[[], Tensor | None]]] = []  # plain `.grad`s, while others hold them
        self._reduced: set[Gradients] = set()
        self._used = np.zeros(len(self._ledger.local), bool)
        self._world.offer([])

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._accumulators.clear()

    def _hook(self, slab: Gradients, index: int, parameter: Tensor) -> None:
        # A frozen parameter may be thawed at any time, and its accumulator lives as long as we hold it.
        trains = parameter.requires_grad
        node = get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(trains)
        self._accumulators[id(parameter)] = node, slab, index
        self._handles.append(node.register_prehook(partial(_call, weakref.WeakMethod(self._arrive), id(parameter))))

    @property
    def _stays_local(self) -> bool:
        return self.accumulating and not self._reduces_every_pass

    @property
    def _is_own_affair(self) -> bool:
        """Whether this pass is left to autograd, as one outside DDP's training step is."""
        return not self._running() and not self.is_collective()

    def note_cast(self, cast: ShardedTensor, parameter: ShardedTensor) -> None:
        if parameter.requires_grad and torch.is_grad_enabled() and id(parameter) in self._accumulators:
            self._casts.append((cast, parameter))

    def hook_casts(self) -> None:
        """Takes gradients before autograd widens them. Casts get their autograd node only after dispatch."""
        casts, self._casts = self._casts, []
        for cast, parameter in casts:
            if cast.grad_fn is not None and not internals.version(cast):  # after an edit, the node is the edit's
                cast.grad_fn.register_prehook(partial(_call, weakref.WeakMethod(self._arrive_narrow), id(parameter)))

    def watch(self, loss: Tensor) -> None:
        """Has this rank take part in the coming backward pass, even if no gradient reaches its parameters."""
        self.hook_casts()
        self._running = lambda: None
        if loss.requires_grad:
            loss.register_hook(lambda _: self._begin())

    def _begin(self) -> None:
        if self._running():
            return
        self.reset()
        # A pass that raises drops its callbacks without calling them.
        self._running = weakref.ref(end := partial(self._end))
        internals.after_backward(end)
        del end
        for slab in self._ledger.slabs:
            for index, parameter in enumerate(slab.unit.parameters):
                if not slab.holds(index, grad := parameter.grad):
                    slab.retire(index)
                    stays = self._stays_local and type(grad) is not ShardedTensor
                    if grad is not None and not stays and type(parameter) is ShardedTensor:
                        parameter.grad = None
                        if type(grad) is Tensor and grad.layout is torch.strided:
                            self._assigned.append((parameter, self._while_held(parameter, grad)))
                        self._add(slab, index, grad.detach())
        self._world.meet("backward")
        self.on_begin()

    def _while_held(self, parameter: Tensor, grad: Tensor) -> Callable[[], Tensor | None]:
        """A `.grad` that the user keeps, or has cut from a flat buffer, must stay the tensor that backward adds to."""
        is_cut = id(parameter) not in self._made_by_autograd and internals.storage_users(grad) > 1
        self._made_by_autograd.discard(id(parameter))
        return (lambda: grad) if is_cut else weakref.ref(grad)

    def _add(self, slab: Gradients, index: int, grad: Tensor) -> None:
        unit = slab.unit
        grad = grad.whole() if type(grad) is ShardedTensor else grad.to_dense() if grad.is_sparse else grad
        flat = unit.parameters[index].window.flatten(grad.detach() if grad.requires_grad else grad)
        if (pending := self._pending.get(slab)) is None:
            pending = self._pending[slab] = _Pending(slab)
        earlier = pending.tensors[index]
        pending.tensors[index] = flat if earlier is None else earlier.to(unit.dtype) + flat
        self._used[slab.first_row + index] = True

    def _private(self, grad: Tensor) -> Tensor:
        """It waits for the rest of its unit, and a later node that shares it may change it in place."""
        return grad.clone() if type(grad) is Tensor and self._is_shared(grad) else grad

    def _arrive_narrow(self, key: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        node, slab, index = self._accumulators.get(key, (None, None, 0))
        if node is None or slab is None or grads[0] is None or torch.is_grad_enabled():
            return None
        if self._stays_local or self._is_own_affair:
            return None
        if self._world.device.is_on_side_stream():  # only autograd knows how to bring it to the default stream
            return None
        parameter = slab.unit.parameters[index]
        if not parameter.requires_grad or internals.gradient_hooks(parameter) or not internals.will_accumulate(node):
            return None
        self._begin()
        self._add(slab, index, self._private(grads[0]))
        return (None,)

    def _arrive(self, key: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        _, slab, index = self._accumulators[key]
        parameter = slab.unit.parameters[index]
        if self._is_own_affair:
            internals.after_backward(partial(_call_accumulation_hooks, [parameter]))
            return None
        self._begin()
        if self._stays_local and type(parameter.grad) is not ShardedTensor:
            self._kept_local.append(parameter)
            if parameter.grad is None:
                self._made_by_autograd.add(key)
            return None
        if grads[0] is not None and parameter.requires_grad:
            self._add(slab, index, self._private(grads[0]))
        if (pending := self._pending.get(slab)) is not None and slab not in self._ready:
            pending.missing -= 1
            if pending.missing <= 0:
                self._declare_ready(slab)
            elif not slab.unit.small and slab not in self._incomplete:
                self._incomplete.append(slab)
                if len(self._incomplete) > _INCOMPLETE_UNITS:  # its other members are probably unused
                    self._declare_ready(self._incomplete[0])
        return (None,)

    def _declare_ready(self, slab: Gradients) -> None:
        """A unit is reduced once all ranks are ready, so that the order of sums does not depend on timing."""
        if slab in self._incomplete:
            self._incomplete.remove(slab)
        if self._world.size == 1:
            self._reduce(slab)
            return
        self._ready.append(slab)
        self._offer()
        overdue = [(self._id, "insist", each.unit.number) for each in self._ready[:-_UNAGREED_UNITS]]
        self._world.ask(overdue, wait_for_slow_ranks=bool(overdue))

    def _offer(self) -> None:
        self._world.offer([(self._id, "ready", slab.unit.number) for slab in self._ready[-8:]])

    def serve(self, demand: Demand, verb: str, *arguments: Any) -> None:
        if demand.all_present and (demand.unanimous or verb == "insist"):
            self._reduce(self._ledger.slabs[arguments[0]])
            self._offer()

    def _reduce(self, slab: Gradients) -> None:
        for waiting in (self._ready, self._incomplete):
            if slab in waiting:
                waiting.remove(slab)
        add = slab in self._reduced
        if not add:
            fresh = [index for index, parameter in enumerate(slab.unit.parameters) if parameter.grad is None]
            add = len(fresh) < len(slab.unit.parameters) and any(
                slab.holds(index, parameter.grad) for index, parameter in enumerate(slab.unit.parameters)
            )
            for index in fresh if add else ():
                if index in slab.dirty:
                    slab.edit(index).zero_()
            slab.dirty = slab.dirty - set(fresh) if add else set()
            self._reduced.add(slab)
        pending = self._pending.pop(slab, None) or _Pending(slab)
        self._reducer.reduce(slab, pending.tensors, add, may_narrow=not self.accumulating)

    def _end(self) -> None:
        world, slabs = self._world, self._ledger.slabs
        self._ready.clear()
        world.offer([])
        used, waiting = self._used, sorted(slab.unit.number for slab in self._pending)
        with world.present():
            if world.size > 1:
                reports = world.exchange([np.packbits(used).tobytes().hex(), waiting], "the end of backward")
                masks = [np.frombuffer(bytes.fromhex(mask), np.uint8) for mask, _ in reports]
                used = np.unpackbits(np.bitwise_or.reduce(masks), count=len(used))
                waiting = sorted({number for _, numbers in reports for number in numbers})
            for number in waiting:
                self._reduce(slabs[number])
            self._reducer.drain()
            if not self.accumulating:
                self._replicas.average_gradients()
            world.mark_written()
        changed = self._kept_local + self._publish(used.tolist())
        assigned = self._assigned
        self.reset()
        for parameter, reference in assigned:
            if (grad := reference()) is not None:
                grad.detach().copy_(parameter.grad)  # type: ignore[arg-type]
                parameter.grad = grad
        _call_accumulation_hooks(changed)

    def _publish(self, used: list[Any]) -> list[Tensor]:
        changed: list[Tensor] = []
        for slab in self._ledger.slabs:
            for index, parameter in enumerate(slab.unit.parameters):
                if used[slab.first_row + index]:
                    slab.dirty.add(index)
                    if not slab.holds(index, parameter.grad):
                        slab.publish(index)
                    changed.append(parameter)
        return changed


def _call_accumulation_hooks(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        for hook in tuple(vars(parameter).get(ACCUMULATION_HOOKS, {}).values()):
            hook(parameter)


def _call(method: weakref.WeakMethod, key: int, grads: Any) -> Any:
    """A strong reference from an autograd node would be a cycle that the garbage collector cannot see."""
    return (bound := method()) and bound(key, grads)
