"""Puts the simulated device behind the product's `Device`, `Collectives` and thread pool, and behind Lightning."""

import functools
import inspect
from concurrent.futures import Future
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.loops import utilities

from lightning_zero.optim import host_kernels, updates
from lightning_zero.runtime.arena import Arenas
from lightning_zero.runtime.collectives import Collectives, finished
from lightning_zero.runtime.device import DEVICE_TYPES, Device, allocate
from lightning_zero.runtime.world import World
from lightning_zero.sharding.operands import tensors_in
from lightning_zero_kernels import reference
from simulated import backend
from simulated.memory import DEVICE, ArenaTensor, DeviceBlock, call_with, is_on_device, spans, values_of
from simulated.ordering import Timeline, machine

_UPDATED, _OVERWRITTEN = {"weight", "exp_avg", "exp_avg_sq", "momentum_buffer"}, {"out", "stats", "copy"}


def _as_one_piece_of_work(kernel, on_device):
    signature = inspect.signature(kernel)

    def launch(*args, **kwargs):
        named = signature.bind(*args, **kwargs).arguments
        reads = list(tensors_in(value for name, value in named.items() if name not in _OVERWRITTEN))
        writes = list(tensors_in(value for name, value in named.items() if name in _UPDATED | _OVERWRITTEN))
        if any(is_on_device(each) != on_device for each in reads + writes):
            raise RuntimeError(f"`{kernel.__name__}` was given a pointer to the wrong device")
        note, kind = (machine.queue, "kernel") if on_device else (machine.run, "update")
        note(kind, kernel.__name__, spans(reads), spans(writes))
        return call_with(values_of, kernel, args, kwargs)

    return launch


class SimulatedDevice(Device):
    """Tests set the class's attributes."""

    is_host = False
    unit_numel, alone_numel = 1024, 1024
    kernel_source = reference
    capacity = 2**30
    refuses_to_pin = False

    @property
    def kernels(self):
        return _launchers(*(getattr(self.kernel_source, name) for name in _KERNELS))

    def empty(self, numel, dtype):
        return allocate(numel, dtype, self.target)

    def new_stream(self):
        return machine.new_stream()

    def use(self, stream):
        return machine.using("stream", stream)

    def record(self):
        return machine.record()

    def wait(self, event):
        if event is not None:
            machine.wait(event)

    def synchronize(self, event):
        if event is not None:
            machine.synchronize(event, "an event")

    def pin(self, address, size):
        if not self.refuses_to_pin:
            ArenaTensor.pinned.add(address)
        return not self.refuses_to_pin

    def unpin(self, address):
        # CUDA's waits for the whole device. That is left out, or the garbage collector could hide a race.
        ArenaTensor.pinned.remove(address)

    def memory_limit(self):
        return self.capacity

    def memory_used(self):
        return DeviceBlock.used

    def memory_peak(self):
        return DeviceBlock.peak


_KERNELS = "partition", "gather", "measure", "adam", "sgd"


@functools.cache
def _launchers(*kernels):
    return SimpleNamespace(**{each.__name__: _as_one_piece_of_work(each, on_device=True) for each in kernels})


class StreamCollectives(Collectives):
    """Like NCCL's, they are work on the current stream, and the host does not wait for them."""

    def __init__(self, host):
        super().__init__(host.group)
        self._host = host

    def _queue(self, name, out, *arguments):
        reads = list(tensors_in(arguments))
        backend.require_one_device(name, reads, [out])
        machine.queue("collective", name, spans(reads), spans([out]))
        call_with(values_of, getattr(self._host, name), (out, *arguments), {})()
        return finished

    all_gather = functools.partialmethod(_queue, "all_gather")
    reduce_scatter = functools.partialmethod(_queue, "reduce_scatter")
    all_to_all = functools.partialmethod(_queue, "all_to_all")
    all_reduce = functools.partialmethod(_queue, "all_reduce")
    broadcast = functools.partialmethod(_queue, "broadcast")


class _Task(Future):
    def __init__(self):
        super().__init__()
        self.timeline = Timeline("an update thread")

    def result(self, timeout=None):
        machine.thread.follow(self.timeline.clock)
        return super().result(timeout)


class Pool:
    """As if every task had a thread to itself, and could take any time."""

    def __init__(self, *_, **__):
        self._tasks = []

    def submit(self, function, *args, **kwargs):
        task = _Task()
        task.timeline.follow(machine.thread.clock)
        with machine.using("thread", task.timeline), machine.using("stream", None):
            task.set_result(function(*args, **kwargs))
        self._tasks.append(task)
        return task

    def shutdown(self):
        for task in self._tasks:
            task.result()


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == DEVICE

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(DEVICE, 0)] * devices


@functools.cache
def install():
    """For the life of the process, so call it only in a rank."""
    backend.register()
    DEVICE_TYPES[DEVICE] = SimulatedDevice
    World._new_device_collectives = lambda world: StreamCollectives(world._on_host)
    updates.ThreadPoolExecutor = Pool
    for name in ("adam", "sgd"):
        setattr(host_kernels, name, _as_one_piece_of_work(getattr(host_kernels, name), on_device=False))
    take, initialise, all_reduce = Arenas.take, dist.init_process_group, dist.all_reduce
    Arenas.take = lambda *args, **kwargs: ArenaTensor.watch(take(*args, **kwargs))

    # Lightning's own collectives go over gloo, which knows nothing of this device.
    @torch.inference_mode(False)
    def reduce_anywhere(tensor, *args, **kwargs):
        if is_on_device(tensor):
            machine.queue("collective", "all_reduce", (), spans([tensor]))
        return all_reduce(values_of(tensor) if is_on_device(tensor) else tensor, *args, **kwargs)

    dist.init_process_group = lambda *args, device_id=None, **kwargs: initialise(*args, **kwargs)
    dist.all_reduce = reduce_anywhere
    utilities._distributed_is_initialized = lambda: False  # so it evaluates under `inference_mode`, as with NCCL
