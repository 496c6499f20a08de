"""A run that began under DeepSpeed or FSDP goes on here, and ends where it would have."""

import shutil

import pytest
import torch
from foreign_model import LAST_STEP, SAVED_STEP, WRITTEN, Model, trainer
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import launch

from lightning_zero import ZeroStrategy, consolidate, full_state_dict, gathered
from lightning_zero.checkpoint import CheckpointError, open_checkpoint


def assert_ends_alike(model, name):
    expected = torch.load(WRITTEN / f"{name}.live.pt")["last_weights"]
    torch.testing.assert_close(dict(full_state_dict(model)), expected, rtol=1e-5, atol=1e-6)


def test_resuming_ends_at_the_original_weights(tmp_path):
    consolidate(WRITTEN / "deepspeed_stage_3.ckpt", tmp_path / "deepspeed_stage_3.ckpt")
    paths = [path for path in sorted(WRITTEN.glob("*.ckpt")) if "bf16" not in path.name]

    def resume():
        for number, path in enumerate([*paths, tmp_path / "deepspeed_stage_3.ckpt"]):
            model = Model()
            model.strict_loading = "without_frozen" not in path.name
            trainer(ZeroStrategy(stage=3 - number % 3, offload=bool(number % 2)), 2).fit(model, ckpt_path=path)
            assert_ends_alike(model, path.stem)

    launch(resume, 2)


def test_master_weights_survive_in_a_16_bit_run():
    def resume():
        run, model = trainer(ZeroStrategy.from_deepspeed(stage=3), 2, SAVED_STEP, precision="bf16-true"), Model()
        run.fit(model, ckpt_path=WRITTEN / "deepspeed_stage_3_bf16.ckpt")
        live = torch.load(WRITTEN / "deepspeed_stage_3_bf16.live.pt")
        state = run.optimizers[0].state[model.first.weight]
        assert torch.equal(state["master_weight"].whole(), live["weights"]["first.weight"])
        assert torch.equal(state["exp_avg_sq"].whole(), live["exp_avg_sq"]["first.weight"])
        with gathered(model):
            assert torch.equal(model.first.weight, live["weights"]["first.weight"].bfloat16())

    launch(resume, 2)


class Reordered(Model):
    def configure_optimizers(self):
        made = super().configure_optimizers()
        for group in made["optimizer"].param_groups:
            group["params"] = [each for each in reversed(group["params"]) if each.requires_grad]
        return made


def test_state_follows_names_and_another_optimizer_is_refused():
    def resume():
        for name in ("deepspeed_stage_2", "fsdp2"):
            trainer(ZeroStrategy(), 1).fit(model := Reordered(), ckpt_path=WRITTEN / f"{name}.ckpt")
            assert_ends_alike(model, name)
        with pytest.raises(CheckpointError, match=r"only this one has \['frozen.weight', 'frozen.bias'\]"):
            trainer(ZeroStrategy(), 1).fit(Model().requires_grad_(), ckpt_path=WRITTEN / "deepspeed_stage_2.ckpt")

    launch(resume, 1)


def test_last_finds_a_foreign_checkpoint(tmp_path):
    for name in ("deepspeed_stage_3", "fsdp1"):
        shutil.copytree(WRITTEN / f"{name}.ckpt", tmp_path / name / "last.ckpt")

    def resume():
        for name in ("deepspeed_stage_3", "fsdp1"):
            saving = ModelCheckpoint(tmp_path / name, save_last=True, enable_version_counter=False)
            options = {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
            run = Trainer(
                accelerator="cpu", devices=2, strategy=ZeroStrategy(), max_steps=LAST_STEP, callbacks=saving, **options
            )
            run.fit(model := Model(), ckpt_path="last")
            assert run.ckpt_path.endswith("last.ckpt")
            assert_ends_alike(model, name)
            assert open_checkpoint(tmp_path / name / "last.ckpt").load(True)["global_step"] == LAST_STEP

    launch(resume, 2)
