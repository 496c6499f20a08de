"""Runs on the simulated device give DDP's results and have no race.

A seed draws the options and the user's habits. `ZERO_TEST_SEEDS=200` tries that many at each world size.
"""

import os
from functools import partial

import pytest
from kernel_cases import triton_kernels, use_interpreter
from ranks import launch, on_ranks
from scenarios import assert_same

from simulated.device import SimulatedDevice
from simulated.memory import DEVICE
from simulated.ordering import machine
from simulated.runs import Run, assert_no_race, fit, fit_resume_and_test, outcome

SEEDS = {1: 16, 2: 3, 3: 2}


def compare_with_cpu(runs):
    for run in runs:
        try:
            expected = fit_resume_and_test(run, "cpu")
            assert_same(fit_resume_and_test(run, DEVICE), expected)
            assert_no_race(run)
        except Exception as error:
            error.add_note(f"in {run}")
            raise


@pytest.mark.parametrize("ranks", SEEDS)
def test_fit_resume_and_test(ranks):
    seeds = range(int(os.environ.get("ZERO_TEST_SEEDS", SEEDS[ranks])))
    runs = [Run.drawn(1000 * ranks + seed) for seed in seeds]
    launch(partial(compare_with_cpu, runs), ranks, limit=120 + 20 * len(runs))


@on_ranks(1)
def test_clipping_an_overflow_does_not_spoil_gradients_that_are_zeroed_in_place():
    compare_with_cpu([Run(precision="16-mixed", clip="norm", habits=("keeps gradients", "skips a step"))])


@on_ranks(1)
def test_master_weights_give_what_they_give_on_the_cpu():
    options = {"precision": "bf16-true", "master_weights": True, "gpu_cache": 12_000, "habits": ("edits weights",)}
    compare_with_cpu([Run(optimizer=optimizer, **options) for optimizer in ("adamw", "rmsprop")])


@on_ranks(1)
def test_a_refusal_to_pin_gives_one_warning_and_the_same_result():
    run = Run(precision="bf16-mixed", accumulate=2, clip="norm")
    expected = outcome(fit(run)[0])
    SimulatedDevice.refuses_to_pin = True
    with pytest.warns(UserWarning, match="refused to pin") as caught:
        actual = outcome(fit(run)[0])
    assert sum("refused to pin" in str(each.message) for each in caught) == 1
    assert_same(actual, expected, tolerance=0)
    assert_no_race(run)


@on_ranks(2)
def test_a_fit_through_the_triton_kernels():
    use_interpreter()
    SimulatedDevice.kernel_source = triton_kernels()
    run = Run(gpu_cache=8000, precision="bf16-mixed", clip="norm", depth=1, steps=2, unit_numel=1200)
    expected = outcome(fit(run, "cpu")[0])
    assert_same(outcome(fit(run)[0]), expected)
    assert {"partition", "gather", "adam"} <= {work.name for work in machine.log if work.kind == "kernel"}
    assert_no_race(run)


@on_ranks(2)
def test_an_optimizer_reads_whole_weights_after_the_ranks_gathered_different_ones():
    run = Run(stage=1, optimizer="adafactor", habits=("routes by rank",), alone_numel=500, steps=1)
    expected = outcome(fit(run, "cpu")[0])
    assert_same(outcome(fit(run)[0]), expected)
    assert_no_race(run)
