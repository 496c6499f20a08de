"""The transport between CPU ranks of one host."""

import os
import stat
import time
from unittest import mock

import torch
from ranks import on_ranks, rank
from scenarios import fitted, same_as_ddp, zero

from lightning_zero.optim import updates
from lightning_zero.runtime import local_files, shared_memory
from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.world import current_world


@on_ranks(3)
def test_sums_are_right_across_many_turns_and_the_memory_is_nameless_and_private():
    shared_memory._OUTBOX_BYTES = 256
    fitted(limit_train_batches=1)(zero())
    world = current_world()
    collectives = world.collectives(HOST)
    assert isinstance(collectives, shared_memory.SharedCollectives)
    with world.lockstep("the test"):
        for numel, dtype in ((1, torch.float32), (1000, torch.float32), (33, torch.float64), (64, torch.complex64)):
            values, out = torch.arange(3 * numel).to(dtype), torch.empty(numel, dtype=dtype)
            collectives.reduce_scatter(out, values * (rank() + 1))()
            assert torch.equal(out, 6 * values.view(3, numel)[rank()])
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    ours = [link for link in links if os.path.exists(link) and "memfd:lightning-zero" in os.readlink(link)]
    assert ours and all(os.readlink(link).startswith("/memfd:") for link in ours)
    assert {stat.S_IMODE(os.stat(link).st_mode) for link in ours} == {0o600}


@on_ranks(2)
def test_ranks_that_cannot_open_each_others_memory_use_the_network():
    offer = local_files._offer
    # As from another PID namespace, the path that rank 0 offers names some other file.
    with mock.patch.object(local_files, "_offer", offer if rank() else lambda each: [os.devnull, *offer(each)[1:]]):
        same_as_ddp(fitted())
    assert not isinstance(current_world().collectives(HOST), shared_memory.SharedCollectives)


@on_ranks(2)
def test_a_rank_never_reads_a_slice_that_a_slower_rank_is_still_updating():
    update = updates._update_on_host

    def late(*arguments):
        time.sleep(0.05 * rank())
        update(*arguments)

    with mock.patch.object(updates.host, "usable_cores", return_value=2):
        updates._update_on_host = late
        same_as_ddp(fitted(limit_train_batches=3))
