"""Reading in one process: lazy tensors, other writers' files, and input that is damaged or made to mislead."""

import copy
import json
import os
import pickle
import random
import resource
import shutil
import signal
import threading
import zipfile
from collections import OrderedDict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zlib import crc32

import pytest
import torch
from checkpoint.saving import GOLDEN, assert_equal, contents, each_layout
from ranks import launch

from lightning_zero import consolidate
from lightning_zero.checkpoint import CheckpointError, read_checkpoint
from lightning_zero.checkpoint.archive import ending, lay_out
from lightning_zero.checkpoint.checksums import combined_crc
from lightning_zero.checkpoint.consolidation import write_file
from lightning_zero.checkpoint.manifest import INDEX, MANIFEST, PICKLE
from lightning_zero.checkpoint.packing import pack
from lightning_zero.checkpoint.storages import BLOCK
from lightning_zero.checkpoint.stored_tensor import DataAssignment, StoredTensor


def test_checksums_of_pieces_combine():
    data = random.Random(0).randbytes(100_003)
    pieces = data[:1], b"", data[1:70_000], data[70_000:]
    assert combined_crc((len(piece), crc32(piece)) for piece in pieces) == crc32(data)


def every_kind():
    base = torch.arange(24.0)
    dtypes = torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    views = {"base": base, "view": base[5:17].view(3, 4).t(), "expanded": base[:1].expand(9), "empty": base[:0]}
    others = {"parameter": torch.nn.Parameter(base + 1), "leaf": (base + 2).requires_grad_(), "none": torch.empty(0)}
    others |= {"sparse": torch.eye(3).to_sparse(), "conjugate": torch.tensor([1 + 2j]).conj(), "0-d": torch.tensor(3)}
    return views | others | {str(dtype): base.to(dtype) for dtype in dtypes}


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("writer", ["ours", "torch", "legacy"])
def test_every_kind_of_tensor_is_read_and_consolidated(tmp_path, writer, weights_only):
    expected, path = every_kind(), tmp_path / "a.ckpt"
    if writer == "legacy":
        del expected["torch.uint16"], expected["torch.float8_e4m3fn"]
    if writer == "ours":
        write_file(pack(expected), path)
    else:
        torch.save(expected, path, _use_new_zipfile_serialization=writer == "torch")
    if writer == "legacy" and weights_only and torch.__version__ >= "2.16":  # whose safe loader takes only zips
        with pytest.raises(CheckpointError, match="pass weights_only=False"):
            read_checkpoint(path)
        return
    consolidate(path, tmp_path / "b.ckpt", weights_only=weights_only)
    for actual in (read_checkpoint(path, weights_only), torch.load(tmp_path / "b.ckpt")):
        assert_equal(actual, expected)
        assert isinstance(actual["parameter"], torch.nn.Parameter) and actual["leaf"].requires_grad
        actual["base"].zero_()
        assert not actual["view"].any()


def test_a_stored_tensor_behaves_as_an_ordinary_one(tmp_path):
    plain = torch.randn(3, 4)
    torch.save({"x": plain}, tmp_path / "a.ckpt")

    def assigned(x):
        parameter = torch.nn.Parameter(torch.zeros(3, 4))
        with DataAssignment():
            parameter.data = x
        return parameter + 0

    def assigned_by_a_module(x):
        layer = torch.nn.Linear(4, 3, bias=False)
        layer.load_state_dict({"weight": x}, assign=True)
        assert isinstance(layer.weight, torch.nn.Parameter) and not isinstance(layer.weight, StoredTensor)
        return layer.weight

    uses = [
        *(lambda x: x.numpy(), lambda x: x.tolist(), lambda x: torch.cat([x, x]), lambda x: x.T @ x, lambda x: x[1:]),
        *(copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), torch.nn.Parameter, torch.as_tensor, list),
        *(assigned, assigned_by_a_module, lambda x: torch.zeros(2, 3, 4).copy_(x), lambda x: len(repr(x))),
    ]
    for use in uses:
        torch.testing.assert_close(use(read_checkpoint(tmp_path / "a.ckpt")["x"]), use(plain), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = read_checkpoint(tmp_path / "a.ckpt")["x"]


def test_a_range_is_read_and_checked_without_the_rest(tmp_path):
    values, path = torch.arange(3 * BLOCK // 8), tmp_path / "a.ckpt"
    write_file(pack({"x": values}), path)
    with path.open("r+b") as file:
        file.seek(5 * BLOCK // 2)
        file.write(b"\xff")
    stored = read_checkpoint(path)["x"]
    assert torch.equal(stored.read(7, BLOCK // 8 + 9), values[7 : BLOCK // 8 + 9])
    with pytest.raises(CheckpointError, match=r"a\.ckpt is damaged.*checksum"):
        stored.read(len(values) - 1, len(values))
    with pytest.raises(CheckpointError, match="checksum"):
        consolidate(path, tmp_path / "b.ckpt")
    assert os.listdir(tmp_path) == ["a.ckpt"]


def test_a_flipped_byte_in_a_file_of_torch_is_found_by_any_range(tmp_path):
    torch.save({"x": torch.zeros(10_000)}, path := tmp_path / "a.ckpt")
    with path.open("r+b") as file:
        file.seek(30_000)
        file.write(b"\1")
    with pytest.raises(CheckpointError, match="checksum"):
        read_checkpoint(path)["x"].read(0, 1)


def golden_copy(layout, folder):
    """Returns the copy's path and its files, the archive first."""
    path = Path(folder) / "a.ckpt"
    (shutil.copy if layout == "file" else shutil.copytree)(GOLDEN / f"{layout}.ckpt", path)
    return path, [path] if layout == "file" else sorted(path.iterdir())


@each_layout
def test_format_version_1_consolidates(layout, tmp_path):
    consolidate(GOLDEN / f"{layout}.ckpt", tmp_path / "a.ckpt")
    assert_equal(dict(torch.load(tmp_path / "a.ckpt")["state_dict"]), torch.load(GOLDEN / "weights.pt"))


@each_layout
def test_any_flipped_byte_is_refused(layout, tmp_path):
    path, files = golden_copy(layout, tmp_path)
    for file in files:
        with file.open("r+b", buffering=0) as stream:
            for offset, byte in list(enumerate(stream.read()))[::3]:
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << offset % 8]), offset)
                with pytest.raises(CheckpointError, match=file.name):
                    contents(path)
                os.pwrite(stream.fileno(), bytes([byte]), offset)


def rewrite(archive, changes):
    """Changes records and keeps the zip around them right, so that the change itself meets the reader."""
    with zipfile.ZipFile(archive) as old:
        records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    archive.write_bytes(ending([], records | {name: change(records[name]) for name, change in changes.items()}))


def with_fields(**fields):
    return {MANIFEST: lambda data: json.dumps(json.loads(data) | fields).encode()}


@each_layout
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2, "new": 1}, "format version 2.*Upgrade"),
        ({"save_id": "../../../outside"}, "impossible name"),
        ({"storages": [[["../x", 4, 0]]]}, "impossible name"),
        ({"storages": [[[0, -4, 0]]]}, "impossible name or size"),
        ({"storages": [[[0, 1 << 60, 0]]]}, "damaged"),
    ],
)
def test_a_manifest_cannot_be_newer_or_reach_outside(layout, fields, message, tmp_path):
    path, files = golden_copy(layout, tmp_path)
    rewrite(files[0], with_fields(**fields))
    with pytest.raises(CheckpointError, match=rf"a\.ckpt.*{message}"):
        read_checkpoint(path)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@each_layout
def test_pickled_code_runs_only_when_asked(layout, tmp_path):
    path, files = golden_copy(layout, tmp_path)
    rewrite(files[0], {PICKLE: lambda _: pickle.dumps({"x": Calls(os.mkdir, str(tmp_path / "ran"))}, protocol=2)})
    with pytest.raises(CheckpointError, match="weights_only=False"):
        read_checkpoint(path)
    consolidate(path, tmp_path / "b.ckpt")
    assert not (tmp_path / "ran").exists()
    read_checkpoint(path, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_small_file_cannot_demand_much_memory(tmp_path):
    storage, rebuild = torch.zeros(1)._typed_storage(), torch._utils._rebuild_tensor_v2
    demands = [Calls(kind, 1 << 31) for kind in (bytearray, torch.FloatTensor, torch.UntypedStorage)]
    demands += [Calls(rebuild, storage, 0, (1 << 40,), (stride,), False, OrderedDict()) for stride in (0, 1)]
    for demand in demands:
        torch.save({"x": demand}, tmp_path / "a.ckpt")
        with pytest.raises(CheckpointError, match=r"holds no data for|does not fit"):
            read_checkpoint(tmp_path / "a.ckpt")


def test_a_web_server_needs_no_support_for_ranges():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=GOLDEN)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/file.ckpt"
            state = launch(lambda: dict(contents(url)["state_dict"]), 1)[0]
        finally:
            server.shutdown()
    assert_equal(state, torch.load(GOLDEN / "weights.pt"))


def test_the_index_alone_or_the_parts_alone_are_no_checkpoint(tmp_path):
    path, _ = golden_copy("sharded", tmp_path)
    with pytest.raises(CheckpointError, match="Pass the folder"):
        read_checkpoint(path / INDEX)
    (path / INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"incomplete.*index\.zip"):
        read_checkpoint(path)


def test_records_past_four_gigabytes_are_found(tmp_path):
    (record,) = lay_out([("data/0", 5 << 30)])
    last = {PICKLE: pickle.dumps({"step": 3}, protocol=2), "version": b"3\n"}
    with (tmp_path / "a.ckpt").open("wb") as file:
        file.write(record.header())
        file.seek(record.size, os.SEEK_CUR)
        file.write(record.descriptor(1) + ending([(record, 1)], last))
    assert torch.load(tmp_path / "a.ckpt") == {"step": 3}


def mutated(data, choice):
    data = bytearray(data)
    for _ in range(choice.choice([1, 1, 2, 8])):
        at, source = choice.randrange(len(data) + 1), choice.randrange(len(data) + 1)
        patches = b"", b"\xff" * 8, b"9" * 15, bytes(4), choice.randbytes(1), data[source : source + 40]
        data[at : at + choice.choice([0, 1, 1, 4, len(data)])] = choice.choice(patches)
    return bytes(data)


@pytest.mark.parametrize("layout", ["file", "sharded", "torch"])
def test_fuzzed_input_is_read_or_refused_within_caps(layout):
    def fuzz():
        path, files = golden_copy("sharded" if layout == "sharded" else "file", ".")
        if layout == "torch":
            torch.save(torch.load(path) | every_kind(), path)
        original, refused = files[0].read_bytes(), 0
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
        for seed in range(int(os.environ.get("CHECKPOINT_FUZZ", "400"))):
            signal.alarm(20)
            choice = random.Random(seed)
            record = choice.choice([None, PICKLE] + [MANIFEST] * (layout != "torch"))
            files[0].write_bytes(original if record else mutated(original, choice))
            if record:
                rewrite(files[0], {record: lambda data: mutated(data, choice)})  # noqa: B023
            try:
                contents(path)
            except CheckpointError as error:
                assert "a.ckpt" in str(error) and "MemoryError" not in str(error), seed
                refused += 1
        return refused

    assert launch(fuzz, 1)[0] > 200
