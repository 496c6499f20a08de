"""Step time and peak memory of ZeroStrategy beside DDP, FSDP2 and DeepSpeed, through the Lightning Trainer.

Every engine trains the same model from the same weights on the same batches, in fresh processes.
Step time is the median from the start of one step to the start of the next.
Host memory is the ranks' peak summed PSS over further, untimed steps, less what they held before building the model.
GPU memory is the allocator's peak after warm-up.
Loss gap is the largest difference from the reference engine's loss at any step, as a share of the first loss.
"""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from matplotlib.figure import Figure
from processes import Launch, start_builds
from report import chosen_shapes, describe_machine, heading, make_parser, markdown_table
from shapes import SHAPES, Shape
from step_timer import Measurement, measure_steps
from workload import ENGINES

CPU_ENGINES = (
    "plain ddp zero zero-network zero-offload zero-1 zero-2 fsdp2 deepspeed-1 deepspeed-2 deepspeed-3 "
    "deepspeed-3-offload"
)
# Those that leave the host's cores idle go first, while DeepSpeed's extensions compile.
GPU_ENGINES = (
    "plain zero ddp fsdp2 deepspeed-3 zero-offload zero-cache fsdp2-offload deepspeed-3-offload reflow "
    "reflow-gpu-weights deepspeed-3-partial deepspeed-2-offload"
)
LOSS_TOLERANCE = {"32-true": 1e-3, "bf16-mixed": 2e-2}


def default_engines(shape: Shape) -> list[str]:
    if shape.recompute:
        return ["zero-offload"]  # peers at this size are run on request: they can exhaust the host
    return (GPU_ENGINES if shape.on_gpu else CPU_ENGINES).split()


@dataclass
class Comparison:
    shape: Shape
    parameters: int
    results: list[Measurement] = field(default_factory=list)

    @property
    def finished(self) -> list[Measurement]:
        return [result for result in self.results if result.losses]

    @property
    def comparable(self) -> list[Measurement]:
        """Those that should train the same weights, with the reference first. Plain ranks share no gradients."""
        results = [result for result in self.finished if result.engine != "plain" or self.shape.ranks == 1]
        return sorted(results, key=lambda result: (result.engine != "ddp", result.engine.startswith("zero")))

    def loss_gap(self, result: Measurement) -> float:
        reference = torch.tensor(self.comparable[0].losses)
        return ((torch.tensor(result.losses) - reference).abs().max() / reference[0]).item()

    def disagrees(self, result: Measurement) -> bool:
        # Written so that a NaN disagrees.
        return result in self.comparable and not self.loss_gap(result) <= LOSS_TOLERANCE[self.shape.precision]

    def table(self) -> str:
        header = ["Engine", "ms a step", "Range", "Host GiB", "Host B/param/rank"]
        header += ["GPU GiB", "GPU B/param/rank"] * self.shape.on_gpu + ["Loss", "Loss gap", "Notes"]
        rows = []
        for result in self.results:
            cells = self._cells(result) if result.losses else [""] * (len(header) - 2)
            rows.append([result.engine, *cells, result.error or "LOSSES DISAGREE" * self.disagrees(result)])
        gpu = "".join({f" ({result.gpu_name})" for result in self.results if result.gpu_name})
        return f"{heading(self.shape, self.parameters)}{gpu}\n\n{markdown_table(header, rows)}"

    def _cells(self, result: Measurement) -> list[str]:
        cells = [f"{result.step_ms:.1f}", f"{min(result.intervals_ms):.0f} to {max(result.intervals_ms):.0f}"]
        cells += [f"{result.host_bytes / 2**30:.2f}", f"{result.host_bytes / self.parameters / self.shape.ranks:.1f}"]
        if self.shape.on_gpu:
            cells += [f"{result.gpu_bytes / 2**30:.2f}", f"{result.gpu_bytes / self.parameters:.1f}"]
        gap = ""
        if result in self.comparable:
            gap = "reference" if result is self.comparable[0] else f"{self.loss_gap(result):.0e}"
        return [*cells, f"{result.losses[0]:.3f} to {result.losses[-1]:.3f}", gap]


def plot(comparisons: list[Comparison], path: Path) -> None:
    columns = 3 if any(comparison.shape.on_gpu for comparison in comparisons) else 2
    heights = [1 + 0.25 * len(comparison.finished) for comparison in comparisons]
    figure = Figure(figsize=(4.5 * columns, sum(heights)), layout="constrained")
    grid = figure.subplots(len(comparisons), columns, squeeze=False, sharey="row", height_ratios=heights)
    for row, comparison in zip(grid, comparisons, strict=True):
        results = comparison.finished[::-1]
        names = [result.engine for result in results]
        colours = ["tab:blue" if name.startswith("zero") else "tab:gray" for name in names]
        series = {
            "ms a step": [result.step_ms for result in results],
            "host GiB": [result.host_bytes / 2**30 for result in results],
            "GPU GiB": [result.gpu_bytes / 2**30 for result in results],
        }
        for axes, (label, values) in zip(row, series.items(), strict=False):
            axes.bar_label(axes.barh(names, values, color=colours), fmt="%.4g", padding=2)
            axes.set_title(f"{comparison.shape.name}: {label}")
            axes.margins(x=0.2)
    figure.savefig(path, dpi=110)


def write(comparisons: list[Comparison], machine: str, out: Path) -> str:
    text = "\n\n".join([machine, *(comparison.table() for comparison in comparisons)])
    (out / "steps.md").write_text(text + "\n")
    record = {"machine": machine, "shapes": [asdict(comparison) for comparison in comparisons]}
    (out / "steps.json").write_text(json.dumps(record, indent=1))
    return text


def main() -> None:
    shapes = ["llama-1b"] if torch.cuda.is_available() else ["wide", "deep", "busy"]
    parser = make_parser(__doc__, shapes, list(SHAPES))
    parser.add_argument("--budget", type=float, default=float("inf"), help="seconds after which nothing more runs")
    args = parser.parse_args()
    deadline = time.monotonic() + args.budget
    plan = [(shape, args.engines or default_engines(shape)) for shape in chosen_shapes(args)]
    builds = start_builds(op for shape, names in plan for name in names for op in ENGINES[name].extensions(shape))
    args.out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    comparisons = []
    for shape, names in plan:
        comparison = Comparison(shape, shape.count_parameters())
        comparisons.append(comparison)
        for name in names:
            if ENGINES[name].offloads or not shape.on_gpu:  # a compiler would take their cores
                for build in builds:
                    build.wait()
            timeout = min(args.timeout, deadline - time.monotonic())
            launch = Launch(shape, args.out / "logs" / f"{shape.name}-{name}.log", timeout)
            result = measure_steps(launch, name) if timeout > 0 else Measurement(name, "not run: out of time")
            comparison.results.append(result)
            summary = result.error or f"{result.step_ms:.1f} ms a step"
            print(f"{shape.name} {name}: {summary} (ran for {result.wall_seconds:.0f} s)", flush=True)
            write(comparisons, machine, args.out)
    plot(comparisons, args.out / "steps.png")
    print("\n" + write(comparisons, machine, args.out))
    raise SystemExit(any(result.error or each.disagrees(result) for each in comparisons for result in each.results))


if __name__ == "__main__":
    main()
