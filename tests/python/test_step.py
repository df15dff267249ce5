"""The training step's accuracy in bf16, and the flags that choose how it is computed."""

import signal
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import BIN, disk_with_room, lines, log, run, wait_until
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG = hf.Qwen2Config(**SIZES, **HEADS, tie_word_embeddings=True)
PUBLISHED_HEADS = {
    "qwen3": hf.Qwen3Config(**SIZES, **HEADS, head_dim=128),
    "gemma3": hf.Gemma3TextConfig(
        **SIZES, **HEADS, head_dim=256, sliding_window=100, sliding_window_pattern=2
    ),
    "qwen3.5": hf.Qwen3_5TextConfig(
        **SIZES,
        **HEADS,
        linear_num_key_heads=4,
        linear_num_value_heads=32,
        layer_types=["linear_attention", "full_attention"],
    ),
    "olmo2": hf.Olmo2Config(**SIZES, **HEADS),
    "granite": hf.GraniteConfig(**SIZES, **HEADS, residual_multiplier=0.22),
}


def save_model(config, folder):
    model = hf.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # The head that forgets slowest would else have nearly all of this gradient, and the ratio
        # of two errors in one number can be anything.
        if name.endswith("A_log"):
            parameter.data.zero_()
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)


def prepare_run(device, windows):
    """On a GPU the windows are long enough to span many tiles of attention."""
    time = 2304 if device == "cuda" else 200
    save_model(CONFIG, "student")
    tokens = (1000 * torch.rand(windows * time + 1) ** 3).long()
    tokens.numpy().astype("uint16").tofile("tokens")
    command = (
        f"train --student student --tokens tokens --dtype bf16 --seq-len {time} --device {device}"
    )
    return command, tokens.unfold(0, time + 1, time).to(device)


def prepare_documents(device):
    """They fill most of two rows."""
    time = 1024 if device == "cuda" else 256
    lengths = torch.tensor([time * share // 100 for share in (60, 50, 30, 20, 13, 5, 2)])
    tokens = (1000 * torch.rand(int(lengths.sum())) ** 3).int()
    # The first third of each is its prompt.
    counted = torch.cat([torch.arange(n) >= n // 3 for n in lengths.tolist()])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    tensors = {"tokens": tokens, "counted": counted, "offsets": offsets}
    save_file(tensors, "docs", {"format": "fusel-documents", "version": "1"})
    command = f"train --student student --tokens docs --seq-len {time} --batch 2 --device {device}"
    labels = torch.where(counted, tokens, -100)
    ids, labels = (x.long().to(device).split(lengths.tolist()) for x in (tokens, labels))
    return command, [(x[None, :-1], y[None, 1:]) for x, y in zip(ids, labels, strict=True)]


def assert_gradients_are_as_exact_as_pytorchs(command, batches, device):
    run("fusel-distill", *f"{command} --steps 1 --clip 1e30 --out run".split())
    state = load_file("run/checkpoint.safetensors", device)
    labels = torch.cat([labels.flatten() for _, labels in batches])
    assert log("run", "tokens") == [(labels >= 0).sum().item()]

    def gradients(dtype):
        model = hf.AutoModelForCausalLM.from_pretrained("student", dtype=dtype).to(device)
        logits = torch.cat([model(ids).logits.flatten(0, 1) for ids, _ in batches])
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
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


@pytest.mark.parametrize("flags", ["--batch 4", "--batch 2 --accumulate 2"])
def test_bf16_gradients_are_as_exact_as_pytorchs(device, flags):
    command, windows = prepare_run(device, 4)
    batches = [(windows[:, :-1], windows[:, 1:])]
    assert_gradients_are_as_exact_as_pytorchs(f"{command} {flags}", batches, device)


@pytest.mark.parametrize("family", PUBLISHED_HEADS)
def test_bf16_gradients_of_packed_documents_are_too(device, family):
    save_model(PUBLISHED_HEADS[family], "student")
    command, batches = prepare_documents(device)
    assert_gradients_are_as_exact_as_pytorchs(f"{command} --dtype bf16", batches, device)


def test_bf16_on_policy_steps_with_a_hidden_term_follow_f32(device):
    save_model(PUBLISHED_HEADS["qwen3"], "teacher")
    save_model(CONFIG, "student")
    command, _ = prepare_documents(device)
    command += " --teacher teacher --hidden-weight 1 --on-policy 0.5 --max-new-tokens 24 --steps 6"
    for dtype in ("f32", "bf16"):
        run("fusel-distill", *f"{command} --dtype {dtype} --out {dtype}".split())
    assert sum(log("bf16", "on_policy")) == 3
    # Rounding changes a few of the draws, and all that follows them.
    for key in ("soft", "hidden"):
        assert log("bf16", key) == pytest.approx(log("f32", key), rel=0.1)


def test_a_save_beside_training_has_its_own_step_and_survives_a_full_disk(device):
    """On a GPU, the run goes on while the checkpoint and the best model are written."""
    command, _ = prepare_run(device, 3)
    command += " --batch 1 --steps 400 --schedule constant --warmup 0 --deterministic"
    command += " --eval-tokens tokens --eval-every 3 --save-every 3"
    process = subprocess.Popen([BIN / "fusel-distill", *command.split(), "--out", "cut"])
    wait_until(process, lambda: lines("cut") > 9)
    process.kill()
    process.wait()
    stored = Path("cut/checkpoint.safetensors").read_bytes()
    state = load_file("cut/checkpoint.safetensors")
    run("fusel-distill", *command.replace("400", str(int(state["step"]))).split(), "--out", "whole")
    torch.testing.assert_close(state, load_file("whole/checkpoint.safetensors"), rtol=0, atol=0)

    resume = f"train --out cut --resume --device {device}".split()
    said = run("fusel-distill", *resume, status=1, preexec_fn=disk_with_room(len(stored) // 2))
    assert "checkpoint.safetensors: File too large" in said
    assert Path("cut/checkpoint.safetensors").read_bytes() == stored
    assert lines("cut") < state["step"] + 12 and not list(Path("cut").rglob("*partial"))
    hf.AutoModelForCausalLM.from_pretrained("cut/best")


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
