"""What a step moves, launches and waits for, where model state lives, and what can overlap."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import lightning as L
import pytest
from ranks import PLACE, launch, on_ranks

from lightning_zero.sharding.tensor import ShardedTensor
from simulated.memory import DEVICE, ArenaTensor, DeviceBlock
from simulated.ordering import machine
from simulated.runs import CAPACITY, Model, Run, assert_no_race, batches, begin, trainer

# Each of the layers' matrices is a unit.
WIDE = Run(width=128, depth=8, unit_numel=2**14, alone_numel=2**14, precision="bf16-mixed", clip="norm")
# Biases and norm weights, 1.5% of this model, travel in fp32 both ways.
VECTORS = 0.05
MATMULS = "aten.addmm.default", "aten.mm.default"


class Meter(L.Callback):
    """Fits `run`. Sizes are in bytes for each of this rank's parameter elements, unless they are named otherwise."""

    def __init__(self, run):
        self._starts, self.host_memory, self.device_memory, self.places = [], [], [], set()
        begin(run)
        model = Model(run)
        self._earlier_bytes = DeviceBlock.used
        self._earlier_host_bytes = sum(ArenaTensor.blocks.values())
        trainer(run, callbacks=[self]).fit(model, batches(run.steps * run.accumulate))
        assert_no_race(run)
        self.steps = [machine.log[start:stop] for start, stop in pairwise(self._starts)]

    def on_train_batch_start(self, trainer, module, batch, index):
        self.numel = sum(each.numel() for each in module.parameters()) / trainer.world_size
        self.units = len(trainer.strategy.session.engine.units)
        if index % trainer.accumulate_grad_batches == 0:
            self._starts.append(len(machine.log))

    def on_train_batch_end(self, *_):
        self.host_memory.append((sum(ArenaTensor.blocks.values()) - self._earlier_host_bytes) / self.numel)
        self.device_memory.append((DeviceBlock.used - self._earlier_bytes) / self.numel)
        self.peak_bytes = DeviceBlock.peak - self._earlier_bytes

    def on_train_epoch_end(self, trainer, module):
        self._starts.append(len(machine.log))
        state = [value for each in trainer.optimizers[0].state.values() for value in each.values() if value.ndim]
        assert {each.device.type for each in module.parameters()} == {DEVICE}
        assert state and all(type(each) is ShardedTensor for each in state)
        self.places = {each.shard.read().device.type for each in (*module.parameters(), *state)}

    def host_traffic(self, *kinds):
        return sum(work.host_bytes for work in self.steps[-1] if not kinds or work.kind in kinds) / self.numel

    def count(self, kind):
        return Counter(work.name for work in self.steps[-1] if work.kind == kind)


def check_the_budget():
    ranks = PLACE["WORLD_SIZE"]
    meter, gradient = Meter(WIDE), 2 if ranks == 1 else 4
    assert meter.places == {"cpu"}
    assert meter.host_memory[-1] == pytest.approx(14 + gradient, abs=VECTORS)
    assert meter.host_traffic("download") == pytest.approx(gradient, abs=VECTORS)
    assert 2 < meter.host_traffic("upload") <= 4
    assert meter.host_traffic("update") == pytest.approx(26 + gradient, abs=VECTORS)
    assert meter.host_traffic("host") == 0
    assert meter.host_traffic() <= (34 if ranks == 1 else 38)

    kernels = meter.count("kernel")
    assert kernels["partition"] == meter.units * min(ranks, 2)
    assert kernels["measure"] == 0
    assert meter.count("collective")["reduce_scatter"] == meter.units * (ranks > 1)
    assert meter.count("collective")["all_gather"] <= 2 * meter.units
    # Inside the engine, the host waits only in the optimizer step: for the clip factor, and for each unit's transfers.
    stalls = [work for work in meter.steps[-1] if work.kind == "synchronize" and work.site]
    last_matmul = [work for work in meter.steps[-1] if work.name in MATMULS][-1]
    assert len(stalls) <= 2 * meter.units + 1
    assert all(stall.tick > last_matmul.tick for stall in stalls)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_offloaded_step_keeps_to_its_budget(ranks):
    launch(check_the_budget, ranks)


@on_ranks(1)
def test_each_option_moves_only_what_it_must():
    summed = Meter(replace(WIDE, accumulate=2))
    assert summed.host_memory[-1] == pytest.approx(18, abs=VECTORS)
    assert summed.host_traffic("download") == pytest.approx(2 * 4, abs=VECTORS)
    assert summed.host_traffic("host") == 0

    kept = Meter(replace(WIDE, offload="optimizer"))
    assert kept.host_traffic("upload") == pytest.approx(2, abs=VECTORS)

    resident = Meter(replace(WIDE, offload=False))
    assert resident.places == {DEVICE}
    assert resident.host_traffic() == resident.host_memory[-1] == 0
    assert resident.count("kernel")["adam"] == resident.units
    assert not resident.count("synchronize")

    assert Meter(replace(WIDE, optimizer="rmsprop")).places == {"cpu"}


@on_ranks(1)
def test_device_memory_does_not_follow_the_model():
    small, large = (Meter(replace(WIDE, depth=depth, steps=2)) for depth in (8, 24))
    # Activations and the biases' casts grow. A 16-bit copy of the weights would be 2 bytes an element.
    assert (large.peak_bytes - small.peak_bytes) / (large.numel - small.numel) < 0.5
    assert large.peak_bytes / large.numel < 1


@on_ranks(1)
def test_gpu_cache_takes_its_size_and_auto_gives_memory_back():
    plain, size = Meter(WIDE), 2_000_000
    sized = Meter(replace(WIDE, gpu_cache=size))
    moved = (plain.host_memory[-1] - sized.host_memory[-1]) * plain.numel
    assert size - 16 * WIDE.unit_numel < moved <= size
    assert sized.host_traffic() < 0.6 * plain.host_traffic()

    auto = Meter(replace(WIDE, gpu_cache="auto", steps=5, habits=("squeezes forward",)))
    observed, filled, squeezed = auto.host_memory[1], auto.host_memory[2], auto.host_memory[4]
    assert observed == pytest.approx(plain.host_memory[-1])
    assert 0.6 * CAPACITY < (observed - filled) * auto.numel < CAPACITY
    assert squeezed == pytest.approx(observed)
    assert auto.device_memory[4] < 1


def share_that_overlaps(works, others):
    assert works and others
    return sum(any(map(work.overlaps, others)) for work in works) / len(works)


def check_overlap():
    earlier, step = Meter(WIDE).steps[-2:]
    matmuls = [work for work in step if work.name in MATMULS]
    forward = [work for work in matmuls if work.name == MATMULS[0]]
    uploads = [work for work in of_kind(step, "upload") if work.host_bytes]
    assert share_that_overlaps(uploads, matmuls) > 0.8
    assert share_that_overlaps(of_kind(step, "download"), matmuls) > 0.8
    assert share_that_overlaps(of_kind(step, "download"), uploads) > 0.4
    assert share_that_overlaps(of_kind(earlier, "update"), forward) > 0.6
    assert share_that_overlaps(of_kind(earlier, "update"), uploads) > 0.6
    if PLACE["WORLD_SIZE"] > 1:
        assert share_that_overlaps(of_kind(step, "collective"), matmuls) > 0.8


def of_kind(step, kind):
    return [work for work in step if work.kind == kind]


@pytest.mark.parametrize("ranks", [1, 2])
def test_copies_compute_and_host_updates_can_overlap(ranks):
    launch(check_overlap, ranks)
