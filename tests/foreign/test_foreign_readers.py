"""Checkpoints that DeepSpeed and FSDP really wrote, against the live state of the runs that wrote them."""

import itertools
import os
import pickle
import random
import shutil
import warnings
from collections import OrderedDict

import fsspec
import pytest
import torch
from foreign_model import SAVED_STEP, WRITTEN, Model
from ranks import launch

from lightning_zero import consolidate
from lightning_zero.checkpoint import CheckpointError, read_checkpoint
from lightning_zero.checkpoint.foreign.files import load_saved
from lightning_zero.checkpoint.foreign.inert import Inert
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.storages import FileStorage
from lightning_zero.checkpoint.stored_tensor import StoredTensor, loaded

NAMES = sorted(path.stem for path in WRITTEN.glob("*.ckpt"))
OPTIMIZER_FILE = "checkpoint/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL_FILE = "checkpoint/zero_pp_rank_{}_mp_rank_00_model_states.pt"


def copy_of(name, folder):
    return shutil.copytree(WRITTEN / f"{name}.ckpt", folder / "copy.ckpt")


def live_weights(name):
    weights = torch.load(WRITTEN / f"{name}.live.pt")["weights"]
    return {key: value for key, value in weights.items() if not ("without_frozen" in name and "frozen" in key)}


def assert_identical(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def rewrite(file, change):
    """Saves a DeepSpeed file again after `change`, as another version or another run would have written it."""
    content = loaded(load_saved(OpenFile(Place.of(file)), weights_only=True))
    for key in ("loss_scaler", "zero_stage", "param_slice_mappings"):
        content.get("optimizer_state_dict", {}).pop(key, None)
    change(content)
    torch.save(content, file)


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_moments_match_the_live_run_bit_for_bit(name, tmp_path):
    consolidate(WRITTEN / f"{name}.ckpt", tmp_path / "one.ckpt")
    checkpoint, live = torch.load(tmp_path / "one.ckpt", weights_only=True), torch.load(WRITTEN / f"{name}.live.pt")
    assert_identical(checkpoint["state_dict"], live_weights(name))
    (optimizer,) = checkpoint["optimizer_states"]
    state = {optimizer["parameter_names"][number]: entry for number, entry in optimizer["state"].items()}
    for moment in ("exp_avg", "exp_avg_sq"):
        live[moment].pop("head.weight", None)
        assert_identical({key: entry[moment] for key, entry in state.items()}, live[moment])
    assert {entry["step"].item() for entry in state.values()} == {SAVED_STEP} == {checkpoint["global_step"]}
    assert [group["weight_decay"] for group in optimizer["param_groups"]] == [0.1, 0.0]
    trained = [key for key in optimizer["parameter_names"] if "frozen" not in key]
    assert trained == ["embed.weight", "first.weight", "second.weight", "gain", "first.bias", "second.bias"]
    assert not [key for key in checkpoint if key.startswith(("ds_", "module", "param_", "optimizer_0"))]


@pytest.mark.parametrize("name", ["deepspeed_stage_2", "deepspeed_stage_3", "fsdp1", "fsdp2"])
def test_any_range_is_read_without_loading_the_tensor(name):
    weights = read_checkpoint(WRITTEN / f"{name}.ckpt")["state_dict"]
    for key in ("frozen.weight", "first.weight"):
        expected = live_weights(name)[key].flatten()
        for start, stop in itertools.combinations(range(len(expected) + 1), 2):
            assert torch.equal(weights[key].read(start, stop), expected[start:stop])
    assert all(type(each) is StoredTensor and each.source.loaded is None for each in weights.values())


@pytest.mark.parametrize("name", NAMES)
def test_opening_reads_nothing_but_step_counts(name, monkeypatch):
    sizes, fill = [0], FileStorage._fill
    monkeypatch.setattr(FileStorage, "_fill", lambda self, *where: sizes.append(self.nbytes) or fill(self, *where))
    read_checkpoint(WRITTEN / f"{name}.ckpt")
    assert max(sizes) <= 4


def test_lightning_opens_the_result_and_ties_are_kept(tmp_path):
    consolidate(WRITTEN / "deepspeed_stage_3.ckpt", tmp_path / "one.ckpt")
    weights = torch.load(tmp_path / "one.ckpt")["state_dict"]
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()
    assert_identical(Model.load_from_checkpoint(tmp_path / "one.ckpt").state_dict(), live_weights("deepspeed_stage_3"))


@pytest.mark.parametrize("name", ["deepspeed_stage_3", "fsdp2"])
def test_reading_through_fsspec(name):
    store = fsspec.filesystem("memory")
    store.put(str(WRITTEN / f"{name}.ckpt"), f"/foreign/{name}", recursive=True)
    try:
        assert_identical(loaded(read_checkpoint(f"memory://foreign/{name}")["state_dict"]), live_weights(name))
    finally:
        store.rm("/foreign", recursive=True)


def test_a_tag_folder_and_a_trusted_load_need_no_deepspeed():
    checkpoint = read_checkpoint(WRITTEN / "deepspeed_stage_1.ckpt/checkpoint", weights_only=False)
    assert_identical(loaded(checkpoint["state_dict"]), live_weights("deepspeed_stage_1"))


def test_partitions_that_require_grad_stay_in_their_file(tmp_path):
    torch.save({"flat": torch.ones(3, requires_grad=True)}, tmp_path / "rank.pt")
    assert type(load_saved(OpenFile(Place.of(tmp_path / "rank.pt")), weights_only=True)["flat"]) is StoredTensor


def test_the_wrapper_prefix_of_old_lightning_is_removed(tmp_path):
    def prefixed(entries):
        return OrderedDict((f"_forward_module.{key}", value) for key, value in entries.items())

    def change(saved):
        saved["module"], saved["param_shapes"] = prefixed(saved["module"]), list(map(prefixed, saved["param_shapes"]))

    folder = copy_of("deepspeed_stage_1", tmp_path)
    rewrite(folder / "checkpoint/mp_rank_00_model_states.pt", change)
    checkpoint = loaded(read_checkpoint(folder))
    assert_identical(checkpoint["state_dict"], live_weights("deepspeed_stage_1"))
    assert checkpoint["optimizer_states"][0]["parameter_names"][0] == "embed.weight"


def test_a_weight_that_deepspeed_did_not_save_is_named(tmp_path):
    folder = copy_of("deepspeed_stage_3", tmp_path)
    rewrite(folder / MODEL_FILE.format(0), lambda saved: saved["frozen_param_shapes"].pop("frozen.bias"))
    with pytest.warns(UserWarning, match=r"no values for \['frozen.bias'\]"):
        assert "frozen.bias" not in read_checkpoint(folder)["state_dict"]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("deepspeed_stage_2", [OPTIMIZER_FILE.format(0), OPTIMIZER_FILE.format(2)], r"\(rank 0\), .*\(rank 2\)"),
        ("deepspeed_stage_2", ["checkpoint/mp_rank_00_model_states.pt"], r"model_states.pt \(rank 0\)"),
        ("deepspeed_stage_3", [MODEL_FILE.format(0)], r"model_states.pt \(rank 0\)"),
        ("deepspeed_stage_3", [MODEL_FILE.format(2)], r"model_states.pt \(rank 2\)"),
        ("fsdp2", ["__1_0.distcp", "__2_0.distcp"], r"\(rank 1\), __2_0.distcp \(rank 2\)"),
        ("fsdp1", [".metadata"], r"\.metadata \(rank 0\)"),
        ("fsdp1", ["meta.pt"], r"meta.pt \(rank 0\)"),
    ],
)
def test_missing_shards_are_named_by_rank(name, files, message, tmp_path):
    folder = copy_of(name, tmp_path)
    for file in files:
        (folder / file).unlink()
    with pytest.raises(CheckpointError, match=f"incomplete.*{message}"):
        read_checkpoint(folder)


@pytest.mark.parametrize(("name", "file"), [("deepspeed_stage_3", OPTIMIZER_FILE.format(1)), ("fsdp2", "__1_0.distcp")])
@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_shard_is_named_and_nothing_is_written(name, file, damage, tmp_path):
    shard = copy_of(name, tmp_path) / file
    data = bytearray(shard.read_bytes())
    if damage == "flipped":
        data[data.index(live_weights(name)["embed.weight"][3].numpy().tobytes())] ^= 1
    shard.write_bytes(data[:-100] if damage == "truncated" else data)
    with pytest.raises(CheckpointError, match=shard.name):
        consolidate(tmp_path / "copy.ckpt", tmp_path / "one.ckpt")
    assert os.listdir(tmp_path) == ["copy.ckpt"]


def test_shards_of_other_saves_are_refused(tmp_path):
    folder = copy_of("deepspeed_stage_2", tmp_path)
    shard = folder / OPTIMIZER_FILE.format(1)
    rewrite(shard, lambda saved: saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"].add_(1))
    with pytest.raises(CheckpointError, match="different steps"):
        read_checkpoint(folder)
    shutil.copy(WRITTEN / "deepspeed_stage_1.ckpt" / OPTIMIZER_FILE.format(1), shard)
    with pytest.raises(CheckpointError, match=r"rank_1.* is not one of 3"):
        read_checkpoint(folder)


def test_tensor_parallel_checkpoints_are_refused(tmp_path):
    folder = copy_of("deepspeed_stage_1", tmp_path)
    (folder / "checkpoint/mp_rank_01_model_states.pt").touch()
    with pytest.raises(CheckpointError, match="tensor, pipeline or expert parallelism"):
        read_checkpoint(folder)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("name", "file"), [("deepspeed_stage_1", OPTIMIZER_FILE.format(1)), ("fsdp2", "meta.pt"), ("fsdp2", ".metadata")]
)
def test_pickled_code_does_not_run(name, file, tmp_path):
    path, code = copy_of(name, tmp_path) / file, MakesAFolder(tmp_path / "ran")
    path.write_bytes(pickle.dumps(code)) if file == ".metadata" else torch.save({"code": code}, path)
    with pytest.raises(CheckpointError, match=path.name):
        read_checkpoint(tmp_path / "copy.ckpt")
    assert not (tmp_path / "ran").exists()


def test_deepspeed_objects_are_inert():
    file = OpenFile(Place.of(WRITTEN / "deepspeed_stage_2.ckpt" / OPTIMIZER_FILE.format(0)))
    assert type(load_saved(file, weights_only=True)["optimizer_state_dict"]["loss_scaler"]) is Inert


def test_metadata_cannot_name_a_file_outside_its_folder(tmp_path):
    index = copy_of("fsdp2", tmp_path) / ".metadata"
    shutil.copy(index.parent / "__1_0.distcp", tmp_path / "outside.x")
    index.write_bytes(index.read_bytes().replace(b"__1_0.distcp", b"../outside.x"))
    with pytest.raises(CheckpointError, match="not one of its shards"):
        read_checkpoint(index.parent)


def fuzz(folder, file, rounds):
    import resource
    import zipfile

    with open("/proc/self/statm") as sizes:
        resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * resource.getpagesize() + 2**30,) * 2)
    warnings.simplefilter("ignore")
    path, generator, refused = folder / file, random.Random(0), 0
    records = {None: path.read_bytes()}
    if file != ".metadata":
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
    target = next(name for name in records if name is None or name.endswith("data.pkl"))
    for _ in range(rounds):
        data = bytearray(records[target])
        data[generator.randrange(len(data))] = generator.choice([0, 1, 127, 255, generator.randrange(256)])
        if target is None:
            path.write_bytes(data)
        else:  # with right checksums, so that the damage gets past them
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in {**records, target: bytes(data)}.items():
                    archive.writestr(name, content)
        try:
            loaded(read_checkpoint(folder))
        except CheckpointError as error:
            assert "MemoryError" not in str(error) and "allocate" not in str(error)
            refused += 1
    return refused


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("deepspeed_stage_3", MODEL_FILE.format(0)),
        ("deepspeed_stage_1", OPTIMIZER_FILE.format(0)),
        ("fsdp2", ".metadata"),
    ],
)
def test_fuzzed_checkpoints_open_or_are_refused(name, file, tmp_path):
    folder, rounds = copy_of(name, tmp_path), int(os.environ.get("CHECKPOINT_FUZZ", "40"))
    assert launch(lambda: fuzz(folder, file, rounds), 1, limit=60 + rounds)[0] > 0
