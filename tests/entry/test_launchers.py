"""Ways of starting ranks. Each script is a real program, in a fresh interpreter."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from ranks import launch
from scenarios import Regressor, assert_same, ddp, fitted

HEADER = """
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from scenarios import Regressor, batches
from lightning_zero import ZeroStrategy, full_state_dict

QUIET = dict(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False, enable_model_summary=False)
"""


def start(folder, script, *launcher, prefix=(), **variables):
    folder.mkdir(exist_ok=True)
    (folder / "main.py").write_text(HEADER + script)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1", **variables}
    command = [*prefix, sys.executable, *launcher, "main.py"]
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    """Returns what each wrote to stderr."""
    try:
        errors = []
        for process in processes:
            errors.append(process.communicate(timeout=240)[1])
            assert process.returncode == 0, errors[-1]
        return errors
    finally:
        for process in processes:
            process.kill()


def weights_under_ddp():
    def body():
        import lightning as L

        L.seed_everything(7, verbose=False)
        return fitted()(ddp())

    return launch(body, 2)[0]


def test_the_parent_of_forked_or_spawned_ranks_gets_the_weights_and_the_best_path(tmp_path):
    script = """
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        L.seed_everything(7)
        module, saving = Regressor(), ModelCheckpoint(method)
        strategy = ZeroStrategy(offload=True, start_method=method)
        trainer = L.Trainer(strategy=strategy, devices=2, callbacks=[saving], **QUIET)
        trainer.fit(module, batches())
        trainer.save_checkpoint("parent.ckpt")
        saved = [torch.load(path)["state_dict"] for path in (saving.best_model_path, "parent.ckpt")]
        torch.save([module.state_dict(), *saved], f"{method}.pt")
"""
    finish(start(tmp_path, script))
    expected = weights_under_ddp()
    for weights in [*torch.load(tmp_path / "fork.pt"), *torch.load(tmp_path / "spawn.pt")]:
        assert_same(weights, expected)


@contextmanager
def two_hosts():
    """Each host's command prefix, interface and address: network namespaces if allowed, else loopback."""
    names = [f"zero{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        yield [((), "lo", "127.0.0.1")] * 2
        return
    try:
        commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} addr add 10.77.0.{number}/24 dev wire"]
            commands += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [(("ip", "netns", "exec", name), "wire", f"10.77.0.{number}") for number, name in enumerate(names, 1)]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_torchrun_agents_with_separate_disks(tmp_path):
    script = """
L.seed_everything(7)
module = Regressor()
run = L.Trainer(strategy="zero_stage_3_offload", devices=1, num_nodes=2, enable_checkpointing=False, **QUIET)
run.fit(module, batches())
run.save_checkpoint("saved.ckpt")
run.test(module, batches(), ckpt_path="saved.ckpt", verbose=False)
if run.is_global_zero:  # the other rank has reached the end of its program by now
    import time
    time.sleep(1)
    torch.save(module.net[0].weight.detach().clone(), "lone.pt")
"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with two_hosts() as hosts:
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--master-addr={hosts[0][2]}",
            f"--master-port={port}",
        ]
        finish(
            *(
                start(
                    tmp_path / f"{node}", script, *torchrun, f"--node-rank={node}", prefix=ip, GLOO_SOCKET_IFNAME=link
                )
                for node, (ip, link, _) in enumerate(hosts)
            )
        )
    expected = weights_under_ddp()
    for node in "01":
        assert_same(Regressor.load_from_checkpoint(tmp_path / node / "saved.ckpt").state_dict(), expected)
    assert_same({"": torch.load(tmp_path / "0/lone.pt")}, {"": expected["net.0.weight"]})


def test_fabric_inside_init_module_in_the_users_own_processes_whose_exit_finishes_a_save(tmp_path):
    script = """
import os, pathlib
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning_zero.fabric import ZeroStrategy
from scenarios import mlp, sgd

def run(rank, port, path):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for strategy, path in (("ddp", "ddp.ckpt"), (ZeroStrategy(offload=True, async_checkpoint=True), path)):
        fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=2)
        fabric.launch()
        fabric.seed_everything(7)
        with fabric.init_module():
            model = mlp()
            model, optimizer = fabric.setup(model, sgd(model))
            for x, y in fabric.setup_dataloaders(batches()):
                fabric.backward((model(x) - y).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            fabric.save(path, {"model": model})

if __name__ == "__main__":
    import pytest
    pathlib.Path("file").touch()
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="exit code 1"):
        torch.multiprocessing.start_processes(run, (find_free_network_port(), "file/lost"), 2, start_method="fork")
    torch.multiprocessing.spawn(run, (find_free_network_port(), "zero.ckpt"), 2)
"""
    (errors,) = finish(start(tmp_path, script))
    assert "The last checkpoint was not saved" in errors and errors.count("ZeRO stage 3, offloaded") == 2
    assert_same(*(torch.load(tmp_path / name)["model"] for name in ("zero.ckpt", "ddp.ckpt")))
