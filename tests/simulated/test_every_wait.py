"""Taking any one wait out of the engine makes one of these runs race."""

from ranks import on_ranks

from lightning_zero.runtime.world import current_world
from simulated.ordering import machine
from simulated.runs import Run, assert_no_race, fit
from simulated.waits import all_waits, without

ONE_RANK = [
    Run(steps=2, precision="bf16-mixed", habits=("edits weights", "reads gradients", "reads state alone")),
    Run(steps=2, habits=("backpropagates late", "edits gradients")),
    Run(stage=2, offload="optimizer", accumulate=2, habits=("edits weights", "keeps gradients", "routes by rank")),
    Run(steps=4, gpu_cache="auto", habits=("squeezes backward",)),
]
TWO_RANKS = [Run(steps=2, gpu_cache=12_000, habits=("reads alone",))]


def serves_other_ranks(wait):
    return wait.function.startswith("World.")


def races(run):
    fit(run)
    return any(current_world().meet("the verdict", bool(machine.races)))


def assert_each_is_needed(waits, runs):
    assert waits
    for run in runs:
        fit(run)
        assert_no_race(run)
    unneeded = []
    for wait in waits:
        with without(wait):
            if not any(map(races, runs)):
                unneeded.append(str(wait))
    assert not unneeded, f"No run needs {unneeded}. Add one that does, or remove the wait."


@on_ranks(1)
def test_every_wait_of_a_step_is_needed():
    # Only CPU ranks share weights, and `test_shared_memory.py` needs that wait.
    waits = [wait for wait in all_waits() if not serves_other_ranks(wait) and wait.function != "Gatherer._share"]
    assert_each_is_needed(waits, ONE_RANK)


@on_ranks(2)
def test_every_wait_for_serving_another_rank_is_needed():
    assert_each_is_needed([wait for wait in all_waits() if serves_other_ranks(wait)], TWO_RANKS)
