"""Calculate the memory that a model needs at each stage and offload setting, and suggest one."""

import argparse

from lightning_zero.cli.exits import Exit, Refusal
from lightning_zero.cli.model_size import parse_count, size_of
from lightning_zero.cli.reading import add_trust
from lightning_zero.engine.options import Offload, format_bytes, parse_size
from lightning_zero.estimate import MOMENTS, PRECISIONS, SETTINGS, Memory, Run, Setting, estimate

_OFFLOAD = {Offload.NOTHING: "False", Offload.OPTIMIZER: '"optimizer"', Offload.EVERYTHING: "True"}
_ROW = "{:<7}{:<13}{:>11}{:>13}{:>11}{:>13}  {}"


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 80GB or 1.5TiB")
    return size


def _count(text: str) -> int:
    if not (count := parse_count(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive count, such as 8 or 20M")
    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a parameter count such as 7B, a Hugging Face config.json or its folder, or a checkpoint")
    add("--gpus", type=_count, default=1, metavar="N", help="GPUs on each node (default: 1)")
    add("--nodes", type=_count, default=1, metavar="N", help="(default: 1)")
    add("--gpu-memory", type=_size, default="80GB", metavar="SIZE", help="of each GPU (default: 80GB)")
    add("--host-memory", type=_size, metavar="SIZE", help="of each node (default: no limit)")
    add("--activations", type=_size, metavar="SIZE", help="to leave free on each GPU (default: a quarter of it)")
    add("--precision", choices=PRECISIONS, default="bf16-mixed", help="the Trainer's (default: bf16-mixed)")
    add("--optimizer", choices=MOMENTS, default="adam", help="momentum is SGD with momentum (default: adam)")
    add("--trainable", type=_count, metavar="COUNT", help="the parameters that are not frozen, such as 20M")
    add("--master-weights", action="store_true", help="as master_weights=True")
    add("--accumulate", action="store_true", help="gradients are accumulated over several batches")
    add_trust(parser)


def run(arguments: argparse.Namespace) -> None:
    model = size_of(arguments.model, not arguments.trust)
    model = model._replace(trainable=arguments.trainable or model.trainable)
    if model.trainable > model.parameters:
        raise Refusal(f"{model.trainable:,} trainable parameters are more than the model's {model.parameters:,}.")
    planned = Run(
        devices=arguments.gpus,
        nodes=arguments.nodes,
        precision=arguments.precision,
        moments=MOMENTS[arguments.optimizer],
        master_weights=arguments.master_weights,
        accumulates=arguments.accumulate,
    )
    reserve = arguments.gpu_memory // 4 if arguments.activations is None else arguments.activations
    print(f"{model.parameters:,} parameters, {model.trainable:,} trainable, {planned.precision}, {arguments.optimizer}")
    print(f"{planned.nodes} x {planned.devices} GPUs of {format_bytes(arguments.gpu_memory)}, ", end="")
    print(f"with {format_bytes(reserve)} of each left for activations. All figures are calculated.\n")
    print(_ROW.format("stage", "offload", "GPU state", "GPU buffers", "each GPU", "each host", "fits"))
    fitting = []
    for setting in SETTINGS:
        memory = estimate(model, planned, setting)
        lacks = _lacking(memory, arguments.gpu_memory - reserve, arguments.host_memory)
        sizes = (format_bytes(each) if each else "-" for each in (*memory[:2], memory.device, memory.host))
        print(_ROW.format(setting.stage, _OFFLOAD[setting.offload], *sizes, f"no: {lacks}" if lacks else "yes"))
        fitting += [] if lacks else [setting]
    if not fitting:
        raise Refusal("No setting fits. Use more nodes, or train fewer parameters.", Exit.NOTHING_FITS)
    print(f"\n{_strategy_line(fitting[0], planned)}")


def _lacking(memory: Memory, gpu: int, host: int | None) -> str:
    short = {"GPU": memory.device > gpu, "host": host is not None and memory.host > host}
    return " and ".join(name for name, is_short in short.items() if is_short)


def _strategy_line(setting: Setting, planned: Run) -> str:
    options = [f"stage={setting.stage}"]
    if setting.offload is not Offload.NOTHING:
        options += [f"offload={_OFFLOAD[setting.offload]}", 'gpu_cache="auto"']
    if planned.master_weights:
        options.append("master_weights=True")
    return f"ZeroStrategy({', '.join(options)})"
