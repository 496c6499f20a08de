"""Both layouts against a real S3 API, served on this machine."""

import os
import signal
from multiprocessing.connection import wait
from unittest import mock

import fsspec
import pytest
import torch
from checkpoint.saving import (
    MODES,
    History,
    assert_equal,
    contents,
    each_layout,
    every_step,
    fit,
    model,
    name_of,
    own_disk,
    saved,
    weights,
)
from moto.server import ThreadedMotoServer
from ranks import launch, rank, start
from scenarios import zero
from torch import nn

from lightning_zero import consolidate
from lightning_zero.checkpoint import CheckpointError, open_checkpoint, plan


@pytest.fixture(scope="module")
def store():
    """The environment that points the ranks at the server, and at nothing else."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    environment = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    launch(lambda: fsspec.filesystem("s3").mkdir("bucket"), 1, environment=environment)
    yield environment
    server.stop()


def keys(prefix):
    return [key.removeprefix(f"bucket/{prefix}/") for key in fsspec.filesystem("s3").find(f"bucket/{prefix}")]


def small():
    return model(build=lambda: nn.Linear(7, 5))


def test_nodes_save_prune_and_resume_last(store):
    def script():
        own_disk()
        straight = weights(fit(zero(), small(), max_epochs=2))
        for mode in MODES:
            url, history = f"s3://bucket/é {name_of(mode)}", History()
            fit(zero(**mode), small(), callbacks=[every_step(url)])
            found = keys(f"é {name_of(mode)}")
            assert {key.split("/")[0] for key in found} == {"epoch=0-step=2.ckpt", "last.ckpt"}
            assert len(found) == (2 if mode["checkpoint_layout"] == "file" else 6)
            callbacks = [history, every_step(url, every_n_train_steps=99)]
            run = fit(zero(**mode), small(), ckpt_path="last", max_epochs=2, callbacks=callbacks)
            assert history.first_step == 2
            assert_equal(weights(run), straight)
        assert os.listdir() == []

    launch(script, 2, nodes=2, environment=store)


@each_layout
def test_a_failed_upload_keeps_the_old_checkpoint_which_consolidates(store, layout):
    def script():
        url = f"s3://bucket/failed-{layout}/a.ckpt"
        run = saved(url, layout, module=small())
        live, before = weights(run), keys(f"failed-{layout}")
        offline = mock.patch("s3fs.S3File.write", side_effect=OSError("the network is down"))
        with offline, pytest.raises(CheckpointError, match="the network is down"):
            run.save_checkpoint(url)
        run.strategy.barrier()
        assert keys(f"failed-{layout}") == before
        consolidate(url, f"{rank()}.ckpt")
        assert_equal(dict(torch.load(f"{rank()}.ckpt")["state_dict"]), dict(live))

    launch(script, 2, environment=store)


def test_what_a_killed_upload_left_is_not_resumed_and_is_cleared(store, tmp_path):
    def killed():
        with mock.patch.object(plan.Plan, "manifest", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            saved("s3://bucket/killed/last.ckpt", "sharded", module=small())

    def again():
        assert len(keys("killed")) == 3
        with pytest.raises(CheckpointError, match="incomplete"):
            open_checkpoint("s3://bucket/killed/last.ckpt")
        history = History()
        callbacks = [history, every_step("s3://bucket/killed", every_n_train_steps=2)]
        fit(zero(checkpoint_layout="sharded"), small(), ckpt_path="last", callbacks=callbacks)
        assert history.first_step == 0 and len(keys("killed")) == 6
        assert contents("s3://bucket/killed/last.ckpt")["global_step"] == 2

    for process, _ in start(killed, 2, folder=tmp_path, environment=store):
        ended = wait([process.sentinel], 60)
        process.kill()
        assert ended
    launch(again, 2, environment=store)
