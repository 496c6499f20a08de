"""The examples and the code in the docs, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def python(folder, *arguments):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_loss_falls(output):
    losses = [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.05, output


def test_pretraining_under_lightnings_own_launcher_prints_one_summary(tmp_path):
    output = python(tmp_path, EXAMPLES / "pretrain_gpt.py", "--steps", 11)
    assert_loss_falls(output)
    assert len(re.findall(r"ZeRO stage 3, offloaded: [\d,]+ parameters over 2 ranks", output)) == 1


def test_fabric(tmp_path):
    assert_loss_falls(python(tmp_path, EXAMPLES / "train_with_fabric.py", "--steps", 11))


def test_lightning_cli(tmp_path):
    config = EXAMPLES / "lightning_cli.yaml"
    assert_loss_falls(python(tmp_path, EXAMPLES / "lightning_cli.py", "fit", "-c", config, "--trainer.max_steps=11"))


def test_lora(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    assert_loss_falls(python(tmp_path, EXAMPLES / "finetune_lora.py", "--model", "base", "--steps", 21, "--out", "new"))
    base, new = (LlamaForCausalLM.from_pretrained(tmp_path / name).model for name in ("base", "new"))
    assert base.embed_tokens.weight.equal(new.embed_tokens.weight)
    assert not base.layers[0].mlp.up_proj.weight.equal(new.layers[0].mlp.up_proj.weight)


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(code_blocks(page)))
    python(tmp_path, "page.py")
