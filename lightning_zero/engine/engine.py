"""Puts the parts together for one set of parameters."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from torch import nn

from lightning_zero.engine import gradient_rules  # noqa: F401  (registers its shortcuts)
from lightning_zero.engine.backward import Backward
from lightning_zero.engine.gathering import Gatherer
from lightning_zero.engine.gradients import Ledger
from lightning_zero.engine.grouping import Group, group
from lightning_zero.engine.memory import AutoCache, bytes_per_element, fitting, require_host_memory
from lightning_zero.engine.options import Offload, Options
from lightning_zero.engine.replicas import Replicas
from lightning_zero.engine.unit import Unit
from lightning_zero.runtime import host
from lightning_zero.runtime.arena import Arenas
from lightning_zero.runtime.world import World
from lightning_zero.sharding import rules
from lightning_zero.sharding.tensor import ShardedTensor

# At stage 3, gathered weights may take as much memory as this many full fp32 units.
HELD_UNITS = 5
_STEPS_BEFORE_REPORT = 5


@dataclass
class Workload:
    """What is known about a run before it starts. It shapes units and memory, never results."""

    moments: dict[int, tuple[int, int]] = field(default_factory=dict)  # by parameter id: its optimizer, state count
    autocast: bool = False
    accumulates: bool = False
    recomputed_bytes: int = 0  # the weights of the largest block that runs again in backward


class Engine:
    """Collective to create."""

    def __init__(
        self,
        world: World,
        options: Options,
        model: nn.Module,
        parameters: Mapping[str, ShardedTensor],
        workload: Workload,
        report: Callable[[str], None],
    ) -> None:
        self.world, self.options = world, options
        self._report, self._trains = report, bool(workload.moments)
        self._slow_now: set[str] = set()
        self._slow_streaks: Counter[str] | None = Counter()
        device = world.device
        groups = group(parameters, _kinds(model, parameters, workload), device)
        costs = [self._cost(each, workload) for each in groups]
        on_host = [not cached for cached in fitting(costs, self._device_budget())]
        self.host_bytes = sum(cost for cost, hosted in zip(costs, on_host, strict=True) if hosted)
        self.device_bytes = sum(costs) - self.host_bytes
        held = sum(local.nbytes for each in parameters.values() if (local := each.shard.read()).is_cpu)
        require_host_memory(world, self.host_bytes, held)
        arenas = Arenas(device, math.ceil(self.host_bytes / 4))
        sizes = [each.layout(world.size).size * world.size * each.first.dtype.itemsize for each in groups]
        shared = world.collectives(device.target).shared_buffers(sizes) if world.size > 1 else [None] * len(sizes)
        self.units = [Unit(n, each, world, arenas, on_host[n], shared[n]) for n, each in enumerate(groups)]
        host.return_freed_memory()
        self.ledger = Ledger(world, self.units)
        self.replicas = Replicas(world, model)
        keep_slices = options.offload is Offload.OPTIMIZER
        budget = HELD_UNITS * 4 * device.unit_numel + workload.recomputed_bytes if options.stage == 3 else math.inf
        self.gathered_bytes = min(budget, sum(each.nbytes for each in parameters.values()))
        self.gatherer = Gatherer(world, self.units, budget, keep_slices and options.stage == 3)
        self.backward = Backward(world, self.ledger, self.replicas, reduces_every_pass=options.stage > 1)
        self.backward.on_begin = lambda: self.gatherer.begin_pass("backward")
        self._cache = (
            AutoCache(device, self.units, costs) if options.gpu_cache == "auto" and not device.is_host else None
        )
        if self._cache:
            self.gatherer.on_progress = self._cache.check
        if world.size > 1 or (self.host_bytes and not device.is_host):
            for unit in self.units:
                unit.on_slow_read = self._slow_now.add
        rules.on_cast.append(self.backward.note_cast)

    def _device_budget(self) -> float:
        if self.world.device.is_host:
            return -1
        if self.options.offload is Offload.NOTHING:
            return math.inf
        return self.options.gpu_cache or -1 if self.options.gpu_cache != "auto" else -1

    def _cost(self, each: Group, workload: Workload) -> int:
        world, first = self.world, each.first
        offloads = self.options.offload is not Offload.NOTHING
        size = bytes_per_element(
            first.dtype,
            trains=first.requires_grad and bool(workload.moments),
            moments=workload.moments.get(id(first), (0, 0))[1],
            rounded=workload.autocast and not each.small and not world.device.is_host and (offloads or world.size == 1),
            narrow_gradients=world.size == 1 and not workload.accumulates,
            master_weights=self.options.master_weights,
        )
        return size * each.layout(world.size).size

    def bytes_on_device(self) -> int:
        units = [unit for unit in self.units if not unit.on_host]
        buffers = [slab.buffer for unit in units for slab in unit.slabs] + [unit.weights.rounded for unit in units]
        return sum(buffer.nbytes for buffer in buffers if buffer is not None)

    def is_intact(self) -> bool:
        """False once a parameter has been turned into something else, as by a change of its shape."""
        return all(
            type(parameter) is ShardedTensor and parameter.shard.home is unit.weights and parameter.covers_shard()
            for unit in self.units
            for parameter in unit.parameters
        )

    def begin_pass(self, kind: str) -> None:
        self.gatherer.begin_pass(kind)
        if self._cache:
            self._cache.fill_when_due()
            if not self._trains:
                self._cache.count_step()

    def count_step(self) -> None:
        if self._cache:
            self._cache.count_step()
        if self._slow_streaks is not None:
            self._slow_streaks = Counter({name: self._slow_streaks[name] + 1 for name in sorted(self._slow_now)})
            for name, streak in self._slow_streaks.most_common(1):
                if streak >= _STEPS_BEFORE_REPORT:
                    self._report(
                        f"An operator needs all of {name} on every step, so it is gathered on its own each time. "
                        "The result is right but slow; elementwise operators and norms need no gather."
                    )
                    self._slow_streaks = None
        self._slow_now.clear()

    def close(self) -> None:
        """Leaves every shard loose, on the host. It starts no collective, so a rank may do it alone."""
        with self.world.present():
            rules.on_cast.remove(self.backward.note_cast)
            self.backward.close()
            for unit in self.units:
                unit.settle()
                for slab in unit.slabs:
                    slab.vacate()
            self.world.device.release_buffers()

    def release(self) -> None:
        """Frees the slabs of a closed engine. Until then it can serve ranks that are behind."""
        for unit in self.units:
            for slab in unit.slabs:
                slab.buffer = None
            unit.weights.rounded = unit.weights.shared = None


def _kinds(model: nn.Module, parameters: Mapping[str, ShardedTensor], workload: Workload) -> dict[str, Hashable]:
    """Embeddings go apart: autocast leaves them alone, and backward does not read them."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    return {name: (id(each) in tables, workload.moments.get(id(each))) for name, each in parameters.items()}
