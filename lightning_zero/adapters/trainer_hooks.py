"""Lightning's strategy hooks, a few lines each. It imports no Trainer, so both of Lightning's packages can use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lightning_zero.adapters.checkpoints import CheckpointHooks
from lightning_zero.adapters.common import HasSession, refuse_precision
from lightning_zero.adapters.reports import explain_out_of_memory, summary
from lightning_zero.engine.engine import Engine
from lightning_zero.engine.options import Options
from lightning_zero.runtime import progress
from lightning_zero.runtime.world import start_world
from lightning_zero.session import Session
from lightning_zero.torch_internals import never_compile

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@never_compile  # a compiled `training_step` may call these
class TrainerHooks(HasSession, CheckpointHooks):
    """List it before a package's `DDPStrategy`."""

    _spawning_launcher: type

    def __init__(
        self,
        stage: int = 3,
        offload: bool | Literal["optimizer"] = False,
        gpu_cache: int | str = 0,
        activation_checkpointing: type[nn.Module] | list[type[nn.Module]] | None = None,
        checkpoint_layout: Literal["file", "sharded"] = "file",
        async_checkpoint: bool = False,
        master_weights: bool = False,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
    ) -> None:
        """
        Args:
            stage: What is sharded. 1: optimizer state; 2: also gradients; 3: also parameters.
            offload: "optimizer" keeps optimizer state and the update on the host. True adds the parameters, at stage 3.
            gpu_cache: With offload, the model state that may stay on each GPU: bytes, a size such as "40GB", or "auto".
            activation_checkpointing: Module classes whose activations are recomputed in backward.
            checkpoint_layout: "file" is one ordinary checkpoint. "sharded" is a directory with a part for each rank.
            async_checkpoint: Whether checkpoints are written while training goes on.
            master_weights: Whether trainable 16-bit parameters get fp32 weights and moments behind them.
        """
        self.options = Options.parse(stage, offload, gpu_cache, activation_checkpointing, master_weights)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
        )
        self._init_checkpoints(checkpoint_layout, async_checkpoint)
        self._all_finished = False

    @property
    def _engine(self) -> Engine:
        assert self.session.engine is not None
        return self.session.engine

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), "_session": None}

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method != "popen":
            self._launcher = self._spawning_launcher(self, start_method=self._start_method)

    def setup_distributed(self) -> None:
        refuse_precision(self.precision_plugin)
        super().setup_distributed()
        progress.enabled = self.is_global_zero and self._trainer.progress_bar_callback is not None
        world = start_world(self.root_device, self._timeout or default_pg_timeout)
        self._session, self._all_finished = Session(world, self.options, rank_zero_warn, self._is_optimizing), False

    def _is_optimizing(self) -> bool:
        """True between a training batch's start hooks and its end hooks."""
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return self._trainer.training and (self.session.world.computing or batches.started > batches.processed)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.session.building(), progress.showing("Building the model"):
            yield

    def setup(self, trainer: "Trainer") -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.model.zero_grad()
        with self.session.building():
            self.precision_plugin.convert_module(self.model)
        self.session.shard(_model_and_copies(trainer))
        self.model_to_device()
        if fitting:
            with self.session.making_optimizers():
                self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self.session.start(
            self.optimizers if fitting else [],
            autocast=self.precision_plugin.precision.endswith("mixed"),
            accumulates=trainer.accumulate_grad_batches > 1,
        )

    def on_train_start(self) -> None:
        super().on_train_start()
        rank_zero_info(summary(self._engine))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self.session.prepare_step(lambda: _model_and_copies(self._trainer), list(self.optimizers))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        averages = self.lightning_module.automatic_optimization and not self._engine.backward.accumulating
        self._engine.replicas.sync_buffers(again_next_time=averages)
        with self.session.computing("training"):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.state.fn == "fit":
            self._engine.replicas.sync_buffers(again_next_time=False)
        with self.session.computing("validation"):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.session.computing("test"):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.session.computing("predict"):
            return super().predict_step(*args, **kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with self.session.backward(closure_loss):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.session.accumulating():
            yield

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().optimizer_step(*args, **kwargs)
        finally:
            self.session.abandon_step()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet("a barrier")
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._meet("a broadcast")
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, Tensor):
            self._meet("a reduction, as in `self.log(sync_dist=True)`")
        return super().reduce(tensor, *args, **kwargs)

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._meet("`all_gather`")
        return super().all_gather(tensor, *args, **kwargs)

    def on_train_end(self) -> None:
        super().on_train_end()
        self._finish("training")

    def on_validation_end(self) -> None:
        super().on_validation_end()
        if self._trainer.state.fn != "fit":
            self._finish("validation")

    def on_test_end(self) -> None:
        super().on_test_end()
        self._finish("testing")

    def on_predict_end(self) -> None:
        super().on_predict_end()
        self._finish("prediction")

    def _finish(self, stage: str) -> None:
        self._meet(f"the end of {stage}")
        self._all_finished = True

    def on_exception(self, exception: BaseException) -> None:
        if self._session is not None:
            self._session.abandon_step()
            explain_out_of_memory(exception, self._session)
            self._session.world.fail(exception)

    def teardown(self) -> None:
        if self._session is not None:
            self._session.stop(together=self._all_finished or self.world_size == 1)
        # Moving a meta parameter to the CPU would raise, and hide the error that refused it.
        if self.model is None or not any(parameter.is_meta for parameter in self.model.parameters()):
            super().teardown()


def _model_and_copies(trainer: "Trainer") -> dict[str, nn.Module]:
    """The model, then the copies of it or of a part of it that callbacks such as `WeightAveraging` keep."""
    model = trainer.lightning_module
    return {"": model} | {
        f"{type(callback).__name__}[{number}].{name}": value
        for number, callback in enumerate(trainer.callbacks)  # type: ignore[attr-defined]
        for name, value in vars(callback).items()
        if isinstance(value, nn.Module) and any(_mirrors(value, part) for part in (model, *model.children()))
    }


def _mirrors(copy: nn.Module, model: nn.Module) -> bool:
    shapes = [[(each.shape, each.device) for each in module.parameters()] for module in (copy, model)]
    return copy is not model and shapes[0] == shapes[1] != []
