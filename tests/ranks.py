"""Runs a test's body on real processes, started as an external launcher would start them."""

import functools
import logging
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import cloudpickle

# A fork server imports torch once, and its children inherit no threads from pytest.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning", "torch._dynamo", "numba", "pytest", "lightning_zero"])
PLACE = {}  # this rank's launcher variables; Lightning drops some from the environment at teardown


def rank():
    return PLACE["RANK"]


def _run_rank(pickled, place, folder, environment, pipe):
    import torch

    from lightning_zero.runtime import host

    PLACE.update(place)
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment, **{key: str(v) for key, v in place.items()}})
    os.chdir(folder)
    host.identity = lambda: f"node{place['NODE_RANK']}"  # so that nodes use the network, not shared memory
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    try:
        outcome = True, cloudpickle.loads(pickled)()
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))
    os._exit(0)


def start(action, ranks, nodes=1, folder=".", environment=None):
    """Starts `action()` on each rank. Returns a (process, pipe that carries its outcome) pair for each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    per_node, started = ranks // nodes, []
    for index in range(ranks):
        place = {"RANK": index, "WORLD_SIZE": ranks, "LOCAL_RANK": index % per_node, "LOCAL_WORLD_SIZE": per_node}
        place |= {"NODE_RANK": index // per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        arguments = cloudpickle.dumps(action), place, os.path.abspath(folder), environment or {}, theirs
        process = _CONTEXT.Process(target=_run_rank, args=arguments)
        process.start()
        theirs.close()
        started.append((process, ours))
    return started


def launch(action, ranks, nodes=1, folder=None, environment=None, limit=180):
    """Returns each rank's result of `action()`, run in `folder` or an empty one. Fails when any rank does."""
    with tempfile.TemporaryDirectory() as empty:
        started = start(action, ranks, nodes, folder or empty, environment)
        waiting = {pipe: index for index, (_, pipe) in enumerate(started)}
        results, deadline = [None] * ranks, time.monotonic() + limit
        try:
            while waiting:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {sorted(waiting.values())} gave no answer in {limit} s"
                for pipe in ready:
                    index = waiting.pop(pipe)
                    succeeded, results[index] = cloudpickle.loads(pipe.recv_bytes())
                    assert succeeded, f"rank {index} failed:\n{results[index]}"
        finally:
            for process, _ in started:
                process.kill()
                process.join()
    return results


def on_ranks(ranks, nodes=1, **options):
    """Decorates a test so that its body runs on each rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            launch(functools.partial(body, **parameters), ranks, nodes, **options)

        return test

    return decorate
