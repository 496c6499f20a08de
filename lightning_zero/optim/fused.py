"""Adam and SGD as one pass over each unit, with the state still where the optimizer expects it."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.engine.engine import Engine
from lightning_zero.engine.gradients import Factor, Gradients
from lightning_zero.engine.unit import Slab, Unit, contiguous_runs
from lightning_zero.optim import masters
from lightning_zero.optim.recipes import Group, Recipe, State
from lightning_zero.optim.updates import Updater
from lightning_zero.sharding.shard import Shard, Source
from lightning_zero.sharding.tensor import ShardedTensor, wrap


class FusedStep:
    """Its methods run in lockstep, inside `optimizer.step`."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, engine: Engine, updater: Updater) -> None:
        self._optimizer, self._recipe, self._engine, self._updater = optimizer, recipe, engine, updater
        self._places = {
            id(parameter): (slab, index)
            for slab in engine.ledger.slabs
            for index, parameter in enumerate(slab.unit.parameters)
            if not parameter.is_complex()
        }
        self._slabs: dict[tuple[Unit, str], Slab] = {}
        self._edits_seen: dict[Unit, int] = {}
        self._steps: dict[Gradients, dict[int, Any]] = defaultdict(dict)

    def fusable(self, group: Group) -> set[int]:
        """The ids of the parameters that it can update. torch steps one that is listed twice, twice."""
        if not self._recipe.accepts(group):
            return set()
        listed = Counter(map(id, group["params"]))
        return {
            id(parameter)
            for parameter in group["params"]
            if listed[id(parameter)] == 1
            and (place := self._places.get(id(parameter)))
            and place[0].holds(place[1], parameter.grad)
        }

    def take(self, group: Group) -> Group:
        """Takes what it can of a group, and returns the rest for the optimizer's own code."""
        fusable = self.fusable(group)
        taken = [parameter for parameter in group["params"] if id(parameter) in fusable]
        rest = [parameter for parameter in group["params"] if id(parameter) not in fusable]
        # With `fused=True`, a GradScaler leaves skipping and unscaling to the optimizer.
        if taken and not getattr(self._optimizer, "found_inf", False):
            self._plan(group, taken)
        if group is self._optimizer.param_groups[-1]:
            self._launch()
        return {**group, "params": rest}

    def _has_masters(self, unit: Unit) -> bool:
        return self._engine.options.master_weights and unit.dtype.itemsize == 2

    def _plan(self, group: Group, parameters: list[Tensor]) -> None:
        names = self._recipe.moments_in(group)
        keeps_state = names or self._engine.options.master_weights
        states: list[State] = [self._optimizer.state[each] if keeps_state else {} for each in parameters]
        for parameter, state, step in zip(parameters, states, self._recipe.advance(group, states), strict=True):
            gradients, index = self._places[id(parameter)]
            unit = gradients.unit
            for name in (*names, masters.KEY) if self._has_masters(unit) else names:
                value = state.get(name)
                if type(value) is not ShardedTensor or value.shard.home is not self._slabs.get((unit, name), self):
                    self._house(unit, index, state, name)
            self._steps[gradients][index] = step
        torch.autograd.graph.increment_version(parameters)

    def _house(self, unit: Unit, index: int, state: State, name: str) -> None:
        """Moves new or loaded state into the unit's slab."""
        parameter, value = unit.parameters[index], state.get(name)
        dtype = torch.float32 if self._has_masters(unit) else unit.dtype
        is_new = (unit, name) not in self._slabs
        if is_new:
            self._slabs[unit, name] = Slab(unit, name, dtype)
        slab, shard = self._slabs[unit, name], Shard(unit.world, parameter.numel(), dtype)
        was_used = index in slab.shards
        slab.house(index, shard)
        state[name] = wrap(Source(shard), parameter.window._replace(dtype=dtype), parameter.device)
        if value is not None:
            state[name].copy_(value)
        elif name == masters.KEY:
            shard.edit().copy_(parameter.shard.read())
        elif was_used:
            shard.edit().zero_()

    def _launch(self) -> None:
        steps, self._steps = self._steps, defaultdict(dict)
        scale, products = getattr(self._optimizer, "grad_scale", None), {}
        # Kernels go first, since a host update starts by waiting for the device.
        for gradients in sorted(steps, key=lambda slab: (slab.unit.on_host, slab.unit.number)):
            if scale is not None:
                if gradients.factor not in products:
                    products[gradients.factor] = Factor((gradients.factor.tensor if gradients.factor else 1) / scale)
                gradients.factor = products[gradients.factor]
            self._update(gradients, steps[gradients])

    def _update(self, gradients: Gradients, steps: dict[int, Any]) -> None:
        unit, weights = gradients.unit, gradients.unit.weights
        weights.prepare_change()
        unit.await_event(unit.reduced)
        weight, copy = weights.buffer, None if weights.rounded_is_stale else weights.rounded
        if self._has_masters(unit):
            weight, copy = self._slabs[unit, masters.KEY].buffer, weights.buffer  # type: ignore[assignment]
            weights.rounded_is_stale = True
            if self._edits_seen.get(unit) != weights.edits:
                masters.follow_edits(weight, weights.buffer)
            # To another optimizer's master, this update is an edit.
            self._edits_seen[unit] = weights.edits = weights.edits + 1
        moments = [slab.buffer if (slab := self._slabs.get((unit, name))) else None for name in self._recipe.moments]
        tensors = [weight, gradients.buffer, *moments]
        for part, step in contiguous_runs(unit, [steps.get(index) for index in range(len(unit.parameters))]):
            self._updater.run(self._recipe.kernel, unit, part, tensors, step, gradients.factor, copy)
