"""What the user is told about memory: at the start of training, and when a GPU runs out."""

import torch

from lightning_zero.engine.engine import Engine
from lightning_zero.engine.options import Offload, format_bytes
from lightning_zero.session import Session


def summary(engine: Engine) -> str:
    world, options = engine.world, engine.options
    count = sum(sum(unit.layout.numels) for unit in engine.units)
    offload = {Offload.NOTHING: "", Offload.OPTIMIZER: ", optimizer offloaded", Offload.EVERYTHING: ", offloaded"}
    gathered = f"up to {format_bytes(engine.gathered_bytes)} of gathered weights"
    on_host = f"{format_bytes(engine.host_bytes * world.ranks_on_host)} on each host"
    if world.device.is_host:
        memory = f"{on_host}, plus {gathered} a rank"
    else:
        memory = f"{format_bytes(engine.device_bytes)} on each GPU plus {gathered}, and {on_host}"
    return (
        f"ZeRO stage {options.stage}{offload[options.offload]}: {count:,} parameters over {world.size} "
        f"rank{'s' * (world.size > 1)}. Model state: {memory}."
    )


def explain_out_of_memory(error: BaseException, session: Session) -> None:
    """Adds to a GPU's out-of-memory error what holds the memory, and the next setting to try."""
    if not isinstance(error, torch.OutOfMemoryError):
        return
    options, engine, used = session.options, session.engine, session.world.device.memory_used()
    state, gathered = (engine.bytes_on_device(), engine.gatherer.held_bytes) if engine else (used, 0)
    rest = max(used - state - gathered, 0)
    if options.gpu_cache and state > rest / 4:
        advice = "a smaller gpu_cache"
    elif options.offload is Offload.NOTHING and state > rest / 4:
        advice = "offload=True"
    elif options.stage < 3 and gathered > rest / 4:
        advice = "stage=3"
    elif options.offload is Offload.OPTIMIZER and gathered > rest / 4:
        advice = "offload=True"
    elif not options.recomputed:
        advice = "activation_checkpointing=[YourBlock]"
    else:
        advice = "a smaller batch with accumulate_grad_batches"
    error.args = (
        f"{error}\n\nOn this GPU, model state holds {format_bytes(state)}, gathered weights {format_bytes(gathered)}, "
        f"and activations and the rest {format_bytes(rest)}. Try {advice}.",
    )
