"""The training step's accuracy in bf16, and the flags that choose how it is computed."""

import signal
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import BIN, lines, log, run, wait_until
from safetensors.torch import load_file

SIZES = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
CONFIG = hf.Qwen2Config(
    **SIZES, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
)


def prepare_run(device, windows):
    """On a GPU the windows are long enough to span many tiles of attention."""
    time = 2304 if device == "cuda" else 200
    model = hf.AutoModelForCausalLM.from_config(CONFIG)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained("student")
    tokens = (1000 * torch.rand(windows * time + 1) ** 3).long()
    tokens.numpy().astype("uint16").tofile("tokens")
    command = (
        f"train --student student --tokens tokens --dtype bf16 --seq-len {time} --device {device}"
    )
    return command, tokens.unfold(0, time + 1, time).to(device)


@pytest.mark.parametrize("flags", ["--batch 4", "--batch 2 --accumulate 2"])
def test_bf16_gradients_are_as_exact_as_pytorchs(device, flags):
    command, windows = prepare_run(device, 4)
    run("fusel-distill", *f"{command} {flags} --steps 1 --clip 1e30 --out run".split())
    state = load_file("run/checkpoint.safetensors", device)

    def gradients(dtype):
        model = hf.AutoModelForCausalLM.from_pretrained("student", dtype=dtype).to(device)
        logits = model(windows[:, :-1]).logits.float()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).backward()
        return {name: p.grad.float() for name, p in model.named_parameters()}

    exact, theirs = gradients(torch.float32), gradients(torch.bfloat16)
    ratios = {
        name: (
            (10 * state[f"optimizer.{name}.moment1"] - g).norm() / (theirs[name] - g).norm()
        ).item()
        for name, g in exact.items()
    }
    print(f"our error over PyTorch's: {min(ratios.values()):.2f} to {max(ratios.values()):.2f}")
    assert max(ratios.values()) < 1.5, ratios


def test_deterministic_run_has_the_same_bits_when_resumed_and_recomputed(device):
    command, _ = prepare_run(device, 9)
    steps = 300 if device == "cuda" else 12
    command = f"{command} --batch 2 --steps {steps} --deterministic --out".split()
    run("fusel-distill", *command, "whole")
    process = subprocess.Popen([BIN / "fusel-distill", *command, "cut"])
    wait_until(process, lambda: lines("cut") >= 3)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    run("fusel-distill", *command, "cut", "--resume", "--recompute")
    assert log("cut", "loss") == log("whole", "loss")
    assert len({Path(folder, "model.safetensors").read_bytes() for folder in ("cut", "whole")}) == 1
    assert log("cut", "peak_bytes")[-1] < log("whole", "peak_bytes")[-1]
