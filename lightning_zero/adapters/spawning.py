"""Brings the trained weights back from ranks that were spawned or forked."""

from typing import Any

from lightning_zero.runtime.world import current_world
from lightning_zero.sharding.tensor import ShardedTensor, become


class ReturnsWholeWeights:
    """List it before a package's `_MultiProcessingLauncher`, which pickles local rank 0's `state_dict()`."""

    def _collect_rank_zero_results(self, trainer: Any, results: Any) -> Any:
        if trainer.state.fn == "fit":
            for parameter in trainer.lightning_module.parameters() if trainer.local_rank == 0 else ():
                if isinstance(parameter, ShardedTensor):
                    become(parameter, parameter.whole())
        current_world().meet("the end of the spawned processes")
        return super()._collect_rank_zero_results(trainer, results)  # type: ignore[misc]

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Any) -> None:
        trainer.lightning_module.trainer = trainer  # the strategy finds it there when the parent saves a checkpoint
        if worker_output.weights_path is not None:
            trainer.lightning_module.configure_model()  # or the parent has no layers to load the weights into
        super()._recover_results_in_main_process(worker_output, trainer)  # type: ignore[misc]
