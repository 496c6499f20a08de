"""Logs where a step waits and what it holds. It imports no Trainer, so both of Lightning's packages can use it."""

from typing import Any

from lightning_zero.engine.options import Offload
from lightning_zero.runtime import host, profiling

_WAITS = {f"zero/{name}_wait_ms": f"wait for {name}" for name in ("gather", "reduce", "update")}
_COPIES = {"zero/copy_ms": "copy"}


class MonitorHooks:
    """Logs to the Trainer's loggers every `log_every_n_steps`. Times are a step's mean on rank 0."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        profiling.time_streams_of(trainer.strategy.session.world.device)
        self._last_step, self._last_totals = trainer.global_step, profiling.totals()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        steps = trainer.global_step - self._last_step
        if steps < max(trainer.log_every_n_steps, 1):
            return
        engine, totals = trainer.strategy.session.engine, profiling.totals()
        offloads = engine.options.offload is not Offload.NOTHING and not engine.world.device.is_host
        ranges = _WAITS | _COPIES if offloads else _WAITS
        metrics = {metric: 1000 * (totals[name] - self._last_totals[name]) / steps for metric, name in ranges.items()}
        metrics["zero/host_bytes"] = host.resident_memory()
        metrics["zero/gathered_bytes"] = engine.gatherer.held_bytes
        if not engine.world.device.is_host:
            metrics["zero/gpu_state_bytes"] = engine.bytes_on_device()
            metrics["zero/gpu_peak_bytes"] = engine.world.device.memory_peak()
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)
        self._last_step, self._last_totals = trainer.global_step, totals

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        profiling.time_streams_of(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        profiling.time_streams_of(None)
