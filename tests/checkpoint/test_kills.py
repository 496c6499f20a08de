"""`kill -9` at seeded moments of saving. `CHECKPOINT_KILLS=200 pytest tests/checkpoint/test_kills.py` runs more."""

import os
import random
import signal
from functools import partial
from multiprocessing.connection import wait

import pytest
from checkpoint.saving import (
    MODES,
    History,
    assert_equal,
    contents,
    every_step,
    fit,
    listing,
    name_of,
    same_batch,
    weights,
)
from ranks import launch, rank, start
from scenarios import zero

KILLS = int(os.environ.get("CHECKPOINT_KILLS", "8"))
STEPS = 3 * KILLS + 12
CALLS = "open", "pwrite", "fsync", "replace", "rename", "remove", "unlink", "rmdir", "symlink", "mkdir"


def arm(seed):
    """Kills the chosen ranks just before or after one of their file system calls."""
    choice = random.Random(seed)
    victims, left = choice.choice([{0}, {0}, {1}, {0, 1}]), choice.uniform(0, 60)
    left /= 1 if 0 in victims else 4

    def tick(cost):
        nonlocal left
        left -= cost
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def armed(call, cost, *arguments, **options):
        tick(cost)
        result = call(*arguments, **options)
        tick(cost)
        return result

    if rank() in victims:
        for name in CALLS:
            # There are many writes, and the few steps of a commit matter more.
            setattr(os, name, partial(armed, getattr(os, name), 0.05 if name == "pwrite" else 0.5))


def train(mode, last, seed=None, steps=STEPS):
    class Doomed(History):
        def on_train_start(self, run, module):
            with open(f"began-{rank()}", "w") as file:
                file.write(str(run.global_step))
            if seed is not None:
                arm(seed)

    callbacks = [Doomed(), every_step("run", save_last=last, enable_version_counter=False)]
    return weights(fit(zero(**mode), data=same_batch(STEPS), ckpt_path="last", callbacks=callbacks, max_steps=steps))


@pytest.fixture(scope="module")
def unbroken():
    def run():
        history = History()
        fit(zero(), data=same_batch(STEPS), callbacks=[history])
        return history.weights

    return launch(run, 2)[0]


@pytest.mark.parametrize("mode", MODES, ids=name_of)
def test_a_kill_leaves_the_old_checkpoint_or_the_new_one(mode, unbroken, tmp_path):
    folder, last_step, last = tmp_path / "run", 0, True
    for seed in range(MODES.index(mode), KILLS, len(MODES)):
        last = True if seed < KILLS / 2 else "link"
        started = start(partial(train, mode, last, seed), 2, folder=tmp_path)
        try:
            for process, _ in started:
                assert wait([process.sentinel], 60), f"a rank outlived its peer (seed {seed})"
                process.join()
            assert -signal.SIGKILL in [process.exitcode for process, _ in started]
        finally:
            for process, _ in started:
                process.kill()
        assert {int((tmp_path / f"began-{each}").read_text()) for each in (0, 1)} <= {last_step, last_step + 1}
        steps = {}
        for path in folder.glob("*.ckpt"):
            if path.exists():  # Lightning's link may dangle
                checkpoint = contents(path)
                steps[path.name] = checkpoint["global_step"]
                assert_equal(dict(checkpoint["state_dict"]), dict(unbroken[checkpoint["global_step"]]))
        assert max(steps.values(), default=0) >= last_step, f"seed {seed} lost a checkpoint"
        last_step = steps.get("last.ckpt", max(steps.values(), default=0))

    final = launch(partial(train, mode, last, steps=last_step + 3), 2, folder=tmp_path)[0]
    assert_equal(final, unbroken[last_step + 3])
    assert all(name.endswith(".ckpt") for name in listing(folder))
    assert all(len(listing(path)) == 3 for path in folder.iterdir() if path.is_dir())
