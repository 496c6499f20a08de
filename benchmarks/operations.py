"""What surrounds the training step, timed beside DDP, FSDP2 and DeepSpeed on a Hugging Face Llama.

Start-up runs from making the Trainer until the first update has been used, which is the end of the second forward.
"""

import subprocess
import sys
from functools import partial
from typing import Any

import lightning.pytorch as pl
from processes import Channel
from shapes import Shape
from step_timer import measure_steps
from stopwatch import Stopwatch, Timings, compare, prepared
from workload import Workload, make_trainer

ENGINES = ["ddp", "zero", "fsdp2", "deepspeed-3"]
MODULES = {"zero": "lightning_zero", "fsdp2": "torch.distributed.fsdp", "deepspeed": "deepspeed", "reflow": "deepspeed"}
VALIDATION_BATCHES = 4
NEW_TOKENS = 16
MICRO_BATCHES = 4
REPEATS = 3
LABELS = {
    "import": "import, after Lightning's",
    "cold_start": "start to first step, cold kernel cache",
    "start": "start to first step, warm kernel cache",
    "set_up": "from_pretrained, sharding and optimizer",
    "validation": f"validation, {VALIDATION_BATCHES} batches",
    "generate": f"generate, {NEW_TOKENS} tokens",
    "accumulation": f"a step of {MICRO_BATCHES} micro-batches",
    "full_state_dict": "full_state_dict",
}


class AfterTraining(Stopwatch):
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.start(trainer, "validation")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.stop(trainer, "validation")

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, Workload)
        network: Any = pl_module.network
        prompt = pl_module.shape.batch(0)["input_ids"][:, :8].to(trainer.strategy.root_device)
        for _ in range(REPEATS):
            with self.timing(trainer, "full_state_dict"):
                pl_module.engine.full_state_dict(pl_module)
        with self.timing(trainer, "generate"), trainer.precision_plugin.forward_context():
            network.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)


def start_cold(shape: Shape, engine: str, channel: Channel) -> None:
    module = prepared(shape, engine)
    make_trainer(shape, module.engine, Stopwatch(channel, first_step="cold_start")).fit(module, module.batches(2))


def start_warm(shape: Shape, engine: str, channel: Channel) -> None:
    module = prepared(shape, engine)
    trainer = make_trainer(shape, module.engine, AfterTraining(channel, "set_up", "start"))
    trainer.fit(module, module.batches(2), module.batches(VALIDATION_BATCHES))


def time_import(module: str, channel: Channel) -> None:
    code = f"import time, lightning; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    channel.report(**{"import": float(output.split()[-1])})


def measure(timings: Timings) -> None:
    shape, engine = timings.shape, timings.engine
    timings.environment = {f"{each}_CACHE_DIR": str(timings.folder / each) for each in ("NUMBA", "TRITON")}
    if module := MODULES.get(engine.split("-")[0]):
        timings.run("import", partial(time_import, module), ranks=1)
    timings.run("cold", partial(start_cold, shape, engine))
    timings.run("warm", partial(start_warm, shape, engine))
    accumulation = measure_steps(timings.launch("accumulation", accumulate=MICRO_BATCHES), engine)
    if accumulation.error:
        timings.errors.append(f"accumulation: {accumulation.error}")
    else:
        timings.seconds["accumulation"] = accumulation.step_ms / 1000


if __name__ == "__main__":
    compare("operations", __doc__, ENGINES, LABELS, measure)
