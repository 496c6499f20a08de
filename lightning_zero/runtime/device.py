"""Streams, events, buffers and kernels behind one interface, so that the same schedule runs on every device."""

import functools
import subprocess
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_zero.torch_internals import storage_users
from lightning_zero_kernels import reference

HOST = torch.device("cpu")
Stream = Any
Event = Any


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised memory that stays writable outside `inference_mode`."""
    if not torch.is_inference_mode_enabled():
        return torch.empty(numel, dtype=dtype, device=device)
    with torch.inference_mode(False):
        return torch.empty(numel, dtype=dtype, device=device)


class Device:
    """The CPU as the compute device: work is done when its call returns, so streams and events are nothing."""

    is_host = True
    # Elements in a unit. Larger units mean fewer collectives; smaller ones mean less memory.
    unit_numel = 2**22
    # A parameter this large is a unit alone, which saves packing and unpacking it.
    alone_numel = 2**19
    _RECYCLE_FROM_BYTES = 2**18

    def __init__(self, target: torch.device) -> None:
        self.target = target
        self._blocks: list[Tensor] = []
        self._blocks_lock = threading.Lock()

    @property
    def kernels(self) -> Any:
        """`partition`, `gather`, `measure`, `adam` and `sgd`."""
        return reference

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A short-lived buffer for the current stream."""
        size = numel * dtype.itemsize
        if size < self._RECYCLE_FROM_BYTES:
            return allocate(numel, dtype, self.target)
        # Page faults make fresh memory several times dearer than the copy that fills it.
        with self._blocks_lock:
            free = (block for block in self._blocks if size <= len(block) <= 2 * size and storage_users(block) == 1)
            block = min(free, key=len, default=None)
            if block is None:
                block = allocate(-(-size // 16) * 16, torch.uint8, self.target)
                self._blocks.append(block)
            return block[:size].view(dtype)

    def release_buffers(self) -> None:
        self._blocks = []

    def new_stream(self) -> Stream:
        return None

    def use(self, stream: Stream) -> AbstractContextManager:
        return nullcontext()

    def is_on_side_stream(self) -> bool:
        """Whether the user's code has left the default stream."""
        return False

    def follow_default_stream(self) -> None:
        """Has the current stream wait for the default one."""

    def keep_for_current_stream(self, tensor: Tensor) -> None:
        """Keeps a freed tensor's memory from reuse until the current stream has done with it."""

    def record(self) -> Event:
        """Marks the work queued so far on the current stream."""
        return None

    def stamp(self) -> Event:
        """Like `record`, for measuring time."""
        return None

    def wait(self, event: Event) -> None:
        """Holds back the current stream, not the host, until `event`."""

    def synchronize(self, event: Event) -> None:
        """Holds back the host until `event`."""

    def pin(self, address: int, size: int) -> bool:
        """Page-locks host memory. False means that the system refused."""
        return False

    def unpin(self, address: int) -> None:
        pass

    def memory_limit(self) -> int:
        """Bytes that this process's tensors could take in all."""
        return 0

    def memory_used(self) -> int:
        return 0

    def memory_peak(self) -> int:
        return 0


class CudaDevice(Device):
    is_host = False
    unit_numel = alone_numel = 2**25

    @functools.cached_property
    def kernels(self) -> Any:  # type: ignore[override]
        import triton

        try:
            triton.runtime.driver.active.get_current_target()
        except (RuntimeError, subprocess.CalledProcessError) as error:  # it builds its launchers with a C compiler
            warnings.warn(f"Triton cannot start, so slower torch operations take its place. {error}", stacklevel=1)
            return reference
        from lightning_zero_kernels.adam import adam
        from lightning_zero_kernels.gather import gather
        from lightning_zero_kernels.measure import measure
        from lightning_zero_kernels.partition import partition
        from lightning_zero_kernels.sgd import sgd

        return SimpleNamespace(partition=partition, gather=gather, measure=measure, adam=adam, sgd=sgd)

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return allocate(numel, dtype, self.target)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.target, priority=-1)

    def use(self, stream: Stream) -> AbstractContextManager:
        if threading.current_thread() is not threading.main_thread():
            torch.cuda.set_device(self.target)  # a new thread starts on GPU 0, and would return to it
        return torch.cuda.stream(stream)

    def is_on_side_stream(self) -> bool:
        return torch.accelerator.current_stream(self.target.index).stream_id != 0

    def follow_default_stream(self) -> None:
        torch.cuda.current_stream(self.target).wait_stream(torch.cuda.default_stream(self.target))

    def keep_for_current_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.target))

    def record(self) -> Event:
        return torch.cuda.current_stream(self.target).record_event()

    def stamp(self) -> Event:
        return torch.cuda.current_stream(self.target).record_event(torch.cuda.Event(enable_timing=True))

    def wait(self, event: Event) -> None:
        if event is not None:
            torch.cuda.current_stream(self.target).wait_event(event)

    def synchronize(self, event: Event) -> None:
        if event is not None:
            event.synchronize()

    def pin(self, address: int, size: int) -> bool:
        with torch.cuda.device(self.target):
            if int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) == 0:
                return True
            # CUDA reports the refusal again at the next kernel launch, which clears it.
            with suppress(RuntimeError):
                torch.ones(1, device=self.target)
        return False

    def unpin(self, address: int) -> None:
        # Any thread may drop the last reference, and its current device would be GPU 0.
        with torch.cuda.device(self.target):
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(address)

    def memory_limit(self) -> int:
        free, total = torch.cuda.mem_get_info(self.target)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.target))
        return min(allowed, free + torch.cuda.memory_reserved(self.target))

    def memory_used(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self.target)["allocated_bytes"]["all"]["current"]

    def memory_peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.target)


DEVICE_TYPES: dict[str, type[Device]] = {"cpu": Device, "cuda": CudaDevice}


@functools.cache
def device_for(target: torch.device) -> Device:
    if target.type not in DEVICE_TYPES:
        raise ValueError(f"ZeroStrategy does not run on {target.type!r}. Pass accelerator='cuda' or 'cpu'.")
    return DEVICE_TYPES[target.type](target)
