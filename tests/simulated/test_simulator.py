"""The simulated device notices what would go wrong on a GPU, and nothing else."""

import pytest
import torch
from ranks import on_ranks

from lightning_zero.runtime.arena import Arenas
from lightning_zero.runtime.device import device_for
from simulated.device import Pool, install
from simulated.memory import DEVICE
from simulated.ordering import machine


def read_on_another_stream(device, waits):
    values, written = torch.ones(4, device=DEVICE), device.record()
    with device.use(device.new_stream()):
        device.wait(written if waits else None)
        values.sum()


def reuse_of_freed_memory(device, waits):
    values, written = torch.ones(4, device=DEVICE), device.record()
    with device.use(device.new_stream()):
        device.wait(written)
        values.sum()
        read = device.record()
    del values
    device.wait(read if waits else None)
    torch.zeros(4, device=DEVICE)


def host_write_during_an_upload(device, waits):
    pinned = Arenas(device, 1).take(4, torch.float32)
    pinned.to(DEVICE, non_blocking=True)
    device.synchronize(device.record() if waits else None)
    pinned[1:2].add_(1)


def host_read_during_a_download(device, waits):
    pinned = Arenas(device, 1).take(4, torch.float32)
    pinned.copy_(torch.ones(4, device=DEVICE), non_blocking=not waits).sum()


def upload_during_an_update(device, waits):
    pinned = Arenas(device, 1).take(4, torch.float32)
    update = Pool().submit(pinned.add_, 1)
    if waits:
        update.result()
    pinned.to(DEVICE, non_blocking=True)


@on_ranks(1)
def test_each_hazard_is_a_race_without_its_wait_and_devices_do_not_mix():
    install()
    device = device_for(torch.device(DEVICE, 0))
    for hazard in (
        read_on_another_stream,
        reuse_of_freed_memory,
        host_write_during_an_upload,
        host_read_during_a_download,
        upload_during_an_update,
    ):
        for waits in (False, True):
            machine.restart()
            hazard(device, waits)
            assert bool(machine.races) != waits, (hazard.__name__, waits, machine.races)

    assert torch.empty(3, device=DEVICE).isnan().all()
    assert (torch.ones(3, device=DEVICE) * torch.tensor(2.0)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=DEVICE) + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3).mul_(torch.tensor(2.0, device=DEVICE))
    with pytest.raises(RuntimeError, match="wrong device"):
        device.kernels.gather(torch.ones(8), None, torch.ones(8, device=DEVICE))
