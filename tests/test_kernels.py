"""The reference kernels, and the Triton kernels as far as they go without a GPU."""

import re
import subprocess
import sys

import kernel_cases as cases
import pytest
import torch
from kernel_cases import BF16, FP16, FP32, FP64
from ranks import launch

from lightning_zero_kernels import reference
from lightning_zero_kernels.layout import Layout
from lightning_zero_kernels.steps import AdamStep, SgdStep

ADAM = AdamStep(0.1, 0.9, 0.99, 1e-8, 0.1, True, False, 1)
SGD = SgdStep(0.1, 0.9, 0.0, 0.1, False, False, True)


@pytest.mark.parametrize(("check", "case"), cases.EACH_CASE)
def test_reference(check, case):
    check(reference, "cpu", *case)


@pytest.mark.parametrize("optimizer", cases.OPTIMIZERS[2::3])
def test_reference_update_of_several_blocks(optimizer):
    cases.check_update(reference, "cpu", (FP32, BF16, BF16, 150_001), optimizer)


def test_reference_does_not_import_triton():
    script = "import sys, lightning_zero_kernels.reference; print('triton' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("check", cases.CHECKS)
def test_triton_in_the_interpreter(check):
    """The interpreter cannot round to bfloat16, so `floats.py` does it there. The GPU tests cover the native cast."""

    def body():
        cases.use_interpreter()
        for case in cases.CHECKS[check]:
            check(cases.triton_kernels(), "cpu", *case)

    launch(body, 1)


def test_triton_in_the_interpreter_agrees_with_the_reference():
    def body():
        cases.use_interpreter()
        cases.check_agrees_with_reference(cases.triton_kernels(), "cpu", (100_003, 64, 40_000), 3)

    launch(body, 1)


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_compiles_to_16_byte_accesses(capability, tmp_path):
    def body():
        compiled, kernels, layout = (
            cases.compile_instead_of_launching(capability),
            cases.triton_kernels(),
            Layout((5, 9), 3),
        )
        stats, factor = torch.empty(2, 2, dtype=FP64), torch.ones(())
        for first, second in (FP32, BF16), (BF16, BF16), (FP16, FP32), (FP64, FP64):
            a, b = (torch.empty(3 * layout.size, dtype=dtype) for dtype in (first, second))
            copy = b if first == FP32 else None
            kernels.partition([None, b[1:10]], layout, a, previous=copy, stats=stats)
            kernels.measure(a[: layout.size], layout, stats)
            kernels.gather(a, layout, b)
            kernels.adam(a, b, a, a, ADAM, grad_factor=factor, copy=copy)
            kernels.sgd(a, b, a, SGD, grad_factor=factor, copy=copy)
        return [(kernel.name, len(kernel.asm["cubin"]), kernel.asm["ptx"]) for kernel in compiled]

    # Single values: four fields of the table, a partial sum, the gradient's factor.
    scalars = {"_partition": 6, "_measure": 5, "_gather": 4, "_adam": 1, "_sgd": 1}
    (compiled,) = launch(body, 1, environment={"TRITON_CACHE_DIR": str(tmp_path)})
    assert {name for name, *_ in compiled} == {*scalars, "_total"}
    for name, size, ptx in compiled:
        assert size > 0 and f".target sm_{capability}" in ptx
        assert not re.search(r"\b(atom|red)\.global", ptx)
        if name in scalars:
            accesses = re.findall(r"\b(?:ld|st)\.global\S*", ptx)
            narrow = [access for access in accesses if not access.endswith((".v4.b32", ".v2.b64"))]
            assert len(narrow) <= scalars[name] and len(narrow) < len(accesses), (name, accesses)


def test_new_sizes_and_hyperparameters_compile_nothing_new(tmp_path):
    def body():
        compiled, kernels = cases.compile_instead_of_launching(90), cases.triton_kernels()
        for numels, ranks, value in ((1,), 1, 1), ((16, 9), 3, 0.5), (range(70), 16, 0):
            layout = Layout(numels, ranks)
            flat, stats = torch.empty(ranks * layout.size), torch.empty(len(numels), 2, dtype=FP64)
            tensors = [torch.empty(numel, dtype=cases.DTYPES[numel % 4]) if numel else None for numel in numels]
            kernels.partition(tensors, layout, flat, scale=value, stats=stats)
            kernels.gather(flat, layout, flat)
            kernels.adam(flat, flat, flat, flat, ADAM._replace(lr=value, weight_decay=value, maximize=not value))
            kernels.sgd(flat, flat, flat, SGD._replace(lr=value, nesterov=not value, first=not value))
        return sorted(name for name, _ in {(kernel.name, kernel.hash) for kernel in compiled})

    (names,) = launch(body, 1, environment={"TRITON_CACHE_DIR": str(tmp_path)})
    assert names == ["_adam", "_gather", "_partition", "_sgd", "_total"]


@pytest.mark.parametrize("load", [lambda: reference, cases.triton_kernels], ids=["reference", "triton"])
def test_bad_arguments_are_refused(load):
    kernels, layout, flat = load(), Layout((5,), 2), torch.zeros(16)
    for message, call in {
        "has 1 tensors, but 2": lambda: kernels.partition([None, None], layout, flat),
        r"tensors\[0\].* 5 elements": lambda: kernels.partition([flat[:4]], layout, flat),
        r"tensors\[0\].*strides \(2,\)": lambda: kernels.partition([flat[:10:2]], layout, flat),
        r"tensors\[0\].*int64": lambda: kernels.partition([torch.arange(5)], layout, flat),
        r"tensors\[0\].*on meta": lambda: kernels.partition([torch.empty(5, device="meta")], layout, flat),
        "`previous`": lambda: kernels.partition([None], layout, flat, previous=flat[:8]),
        "`stats`": lambda: kernels.measure(flat[:8], layout, torch.zeros(1, 2)),
        "`out`": lambda: kernels.gather(flat, layout, flat[:8]),
        "`exp_avg_sq`": lambda: kernels.adam(flat, flat, flat, flat[:8], ADAM),
        "needs a `momentum_buffer`": lambda: kernels.sgd(flat, flat, None, SGD),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
