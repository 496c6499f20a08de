"""Has DeepSpeed and FSDP write the checkpoints in `written/`, each beside the live state of the run that wrote it.

    python tests/foreign/write_fixtures.py [NAME ...]

It needs the `benchmarks` extra and no GPU. The tests need neither this script nor DeepSpeed.
"""

import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

sys.path.append(str(Path(__file__).resolve().parents[1]))

from foreign_model import LAST_STEP, SAVED_STEP, WRITTEN, Model, trainer
from ranks import launch

MOMENTS = "exp_avg", "exp_avg_sq"


class CpuDeepSpeed(DeepSpeedStrategy):
    def setup_environment(self):
        DDPStrategy.setup_environment(self)  # skips the check for CUDA

    def model_sharded_context(self):
        return nullcontext()

    def live(self, module, optimizer):
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if not self.zero_stage_3:
            optimizer._relink_hp_params_optimizer_state()  # its own first link covers only the first group
        with GatheredParameters(list(module.parameters())):
            weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        trained = {name: p for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad}
        live = {"weights": weights | {name: safe_get_full_fp32_param(p).clone() for name, p in trained.items()}}
        for moment in MOMENTS:
            live[moment] = {name: safe_get_full_optimizer_state(p, moment).clone() for name, p in trained.items()}
        return live


class Fsdp2(ModelParallelStrategy):
    def live(self, module, optimizer):
        def whole(tensor):
            return getattr(tensor, "full_tensor", tensor.clone)().clone()

        trained = {name: p for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad}
        live = {moment: {name: whole(optimizer.state[p][moment]) for name, p in trained.items()} for moment in MOMENTS}
        return live | {"weights": {name: whole(tensor) for name, tensor in module.state_dict().items()}}


class Fsdp2Model(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard

        # One matrix is cut by columns, as tensor parallelism cuts them.
        placement = {self.frozen.weight: Shard(1)} if self.trainer.world_size == 3 else {}
        fully_shard(self, mesh=self.device_mesh["data_parallel"], shard_placement_fn=placement.get)

    def forward(self, batch):
        return super().training_step(batch, 0)

    def training_step(self, batch, _):
        return self(batch)


class CpuFsdp(FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)

    def live(self, module, optimizer):
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

        def whole(name, parameter, moment):  # on a CPU, FSDP's own full state reuses one buffer for both moments
            slices = [None] * self.world_size
            torch.distributed.all_gather_object(slices, optimizer.state.get(parameter, {}).get(moment, torch.empty(0)))
            return torch.cat(slices).view_as(weights[name])

        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        live = {moment: {name: whole(name, p, moment) for name, p in trained.items()} for moment in MOMENTS}
        return live | {"weights": weights}


class Record(pl.Callback):
    def __init__(self, name):
        self.path, self.live = Path(name), {}  # relative, because FSDP records it

    def on_train_epoch_end(self, trainer, module):
        self.live[trainer.global_step] = trainer.strategy.live(module, trainer.optimizers[0])
        if trainer.global_step == SAVED_STEP:
            trainer.save_checkpoint(self.path.with_suffix(".ckpt"))
        elif trainer.is_global_zero:
            live = self.live[SAVED_STEP] | {"last_weights": self.live[LAST_STEP]["weights"]}
            torch.save(live, self.path.with_suffix(".live.pt"))


def deepspeed(name, ranks, precision="32-true", exclude_frozen_parameters=False, **zero):
    config = {
        "zero_optimization": {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 1,
    }
    # DeepSpeed reads a rank from the device's index, so CPU devices are numbered too.
    devices = [torch.device("cpu", rank) for rank in range(ranks)]
    strategy = CpuDeepSpeed(
        config=config, parallel_devices=devices, exclude_frozen_parameters=exclude_frozen_parameters
    )
    model = Model()
    if "offload_optimizer" in zero:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        model.optimizer_class = DeepSpeedCPUAdam
    trainer(strategy, ranks, precision=precision, callbacks=Record(name)).fit(model)


def fsdp2(name, ranks):
    trainer(Fsdp2(data_parallel_size=ranks, tensor_parallel_size=1), ranks, callbacks=Record(name)).fit(Fsdp2Model())


def fsdp1(name, ranks):
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

    _AcceleratorConnector._check_strategy_and_fallback = lambda _: None  # skips the check for CUDA
    trainer(CpuFsdp(state_dict_type="sharded"), ranks, callbacks=Record(name)).fit(Model())


RUNS = {
    "deepspeed_stage_1": (2, partial(deepspeed, stage=1, parameter_alignment=True)),
    "deepspeed_stage_2": (3, partial(deepspeed, stage=2, round_robin_gradients=True)),
    "deepspeed_stage_2_bf16": (2, partial(deepspeed, stage=2, precision="bf16-mixed")),
    "deepspeed_stage_2_offload": (2, partial(deepspeed, stage=2, offload_optimizer={"device": "cpu"})),
    "deepspeed_stage_3": (3, partial(deepspeed, stage=3, sub_group_size=8)),
    "deepspeed_stage_3_bf16": (2, partial(deepspeed, stage=3, precision="bf16-true")),
    "deepspeed_stage_3_without_frozen": (2, partial(deepspeed, stage=3, exclude_frozen_parameters=True)),
    "fsdp1": (2, fsdp1),
    "fsdp2": (3, fsdp2),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        ranks, run = RUNS[name]
        checkpoint = WRITTEN / f"{name}.ckpt"
        shutil.rmtree(checkpoint, ignore_errors=True)
        launch(partial(run, name, ranks), ranks, folder=WRITTEN, limit=900)
        for script in checkpoint.glob("zero_to_*.py"):  # DeepSpeed's own source, which it copies in
            script.unlink()
