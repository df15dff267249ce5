"""Teachers in FP8, and checkpoints that are stored in it."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import disk_with_room, distill, log, refused, run
from families import load
from models import edit_json
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "qwen2": hf.Qwen2Config(**SIZES),
    "gemma3": hf.Gemma3TextConfig(**SIZES, head_dim=16),
    "granite": hf.GraniteConfig(**SIZES, residual_multiplier=0.5),
    "gpt2": hf.GPT2Config(vocab_size=200, n_embd=64, n_layer=2, n_head=4, n_positions=64),
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MIXTURES = {
    "qwen3": hf.Qwen3MoeConfig(**SIZES, **EXPERTS),
    "qwen3.5": hf.Qwen3_5MoeTextConfig(
        **SIZES,
        **EXPERTS,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        shared_expert_intermediate_size=32,
        layer_types=["linear_attention", "full_attention"],
    ),
}
READ = "--tokens tokens --seq-len 64"


def save_teacher(family="qwen2"):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config((CONFIGS | MIXTURES)[family])
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("teacher")
    tokens = torch.randint(200, (32 * 64 + 1,))
    tokens.numpy().astype("uint16").tofile("tokens")
    return tokens[:-1].view(32, 64)


def quantized(x, dims):
    scales = x.abs().amax(dims, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def rounded(x, dim):
    codes, scales = quantized(x, dim)
    return codes.float() * scales


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_the_teacher_has_a_scale_for_each_token_and_each_output(device, family):
    rows = save_teacher(family)
    model = load("teacher")
    log_q = model(rows).logits.log_softmax(-1)
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | hf.Conv1D):
            module.weight.copy_(rounded(module.weight, 0 if family == "gpt2" else 1))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], -1))
    log_p = model(rows).logits.log_softmax(-1)
    command = f"eval --model teacher --teacher teacher --teacher-dtype fp8 {READ} --dtype f32"
    found = json.loads(run("fusel-distill", *command.split(), "--device", device))["kl"]
    assert found == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), rel=0.05)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_in_fp8_stays_close(device, family):
    save_teacher(family)
    command = f"eval --model teacher --teacher teacher --teacher-dtype fp8 {READ}"
    found = json.loads(run("fusel-distill", *command.split(), "--device", device))["kl"]
    assert 1e-4 < found < 0.05


def test_experts_that_are_stacked_in_fp8_load():
    save_teacher("qwen3")
    model = load("teacher")
    stored = model.state_dict()
    for name, weight in model.named_parameters():
        if ".experts." in name:
            stored[name], stored[name + "_scale_inv"] = quantized(weight.data, 2)
            weight.data = rounded(weight.data, 2)
    model.save_pretrained("wide")
    save_file(stored, "teacher/model.safetensors")
    scores = [distill(f"eval --model {folder} {READ}") for folder in ("teacher", "wide")]
    assert scores[0] == scores[1]


def store_in_fp8(quantization, suffix, block):
    """Rewrites the teacher, and saves the same numbers in f32 as `wide`."""
    model, stored = load("teacher"), load_file("teacher/model.safetensors")
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            rows, cols = (b or n for b, n in zip(block, weight.shape, strict=True))
            codes, scales = quantized(weight.data.view(len(weight) // rows, rows, -1, cols), (1, 3))
            weight.data = (codes.float() * scales).view_as(weight)
            stored |= {name: codes.view_as(weight), name + suffix: scales.squeeze((1, 3))}
            if not any(block):
                stored[name + suffix] = scales.squeeze()
                stored[name.replace("weight", "input_scale")] = torch.ones(1)
    model.save_pretrained("wide")
    save_file(stored, "teacher/model.safetensors")
    edit_json("teacher/config.json", lambda c: c.update(quantization_config=quantization))
    return stored


@pytest.mark.parametrize(
    "layout",
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "_scale_inv", (16, 32)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, None)),
        ({"quant_method": "fp8"}, "_scale", (None, None)),
    ],
)
def test_a_checkpoint_in_fp8_loads(layout):
    save_teacher()
    store_in_fp8(*layout)
    scores = [distill(f"eval --model {folder} {READ}") for folder in ("teacher", "wide")]
    assert scores[0] == scores[1]
    distill(f"train --student teacher --keep-layers 1 {READ} --steps 1 --lr 1e-9 --out run")
    kept, whole = load("run").model.layers[0], load("wide").model.layers[1]
    torch.testing.assert_close(kept.state_dict(), whole.state_dict())


def test_bad_checkpoints_in_fp8_are_named():
    save_teacher()
    stored = store_in_fp8({"quant_method": "fp8"}, "_scale_inv", (16, 32))
    name, command = "model.layers.1.mlp.up_proj.weight", f"eval --model teacher {READ}"
    save_file(stored | {f"{name}_scale_inv": torch.ones(5, 2)}, "teacher/model.safetensors")
    assert f"{name} is [96, 64], which its scales of [5, 2] do not divide" in refused(command)
    del stored[f"{name}_scale_inv"]
    save_file(stored, "teacher/model.safetensors")
    assert f"{name} is in FP8, but has no weight_scale_inv" in refused(command)
    groups = {"config_groups": {"a": {"weights": {"block_structure": [64, 64]}}}}
    for more in ({"weight_block_size": [64, 64]}, groups):
        fields = {"quantization_config": {"quant_method": "fp8"} | more}
        edit_json("teacher/config.json", lambda c, fields=fields: c.update(fields))
        assert "blocks of 64, which do not divide a size of 96" in refused(command)
    edit_json("teacher/config.json", lambda c: c["quantization_config"].update(quant_method="awq"))
    assert "quantization_config is" in refused(command)

    hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES | {"intermediate_size": 72})).save_pretrained("odd")
    said = refused(f"cache --teacher odd --teacher-dtype fp8 {READ} --out cache")
    assert "multiples of 16, but model.layers.0.mlp.gate_proj is [72, 64]" in said


def test_other_fp8_weights_are_another_teacher():
    save_teacher()
    stored = store_in_fp8({"quant_method": "fp8"}, "_scale_inv", (16, 32))
    command = f"cache --teacher teacher {READ} --out cache"
    distill(command)
    stored["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[0, 0] ^= 1
    save_file(stored, "teacher/model.safetensors")
    assert "another source" in refused(command)


def test_work_goes_on_in_the_dtype_in_which_it_began():
    save_teacher()
    train = f"train --teacher teacher --student teacher {READ} --batch 2 --out"
    distill(f"{train} whole --teacher-dtype fp8 --lr 1e-9 --steps 2")
    distill(f"{train} cut --teacher-dtype fp8 --lr 1e-9 --steps 1")
    distill("train --out cut --resume --steps 2")
    assert log("cut", "loss") == pytest.approx(log("whole", "loss"), rel=1e-3)
    distill(f"{train} plain --steps 1")
    assert log("plain", "loss")[0] < 1e-3 * log("whole", "loss")[0]
    assert "without --teacher-dtype" in refused("train --out plain --resume --teacher-dtype fp8")
    assert "needs --teacher" in refused(f"eval --model teacher {READ} --teacher-dtype fp8")

    cache = f"cache --teacher teacher {READ} --out"
    for command in (f"{cache} a --teacher-dtype fp8", f"{cache} a", f"{cache} b"):
        distill(command)
    shards = [load_file(f"{folder}/shard-00000.safetensors") for folder in "ab"]
    assert not torch.equal(shards[0]["logprobs"], shards[1]["logprobs"])
    assert "without --teacher-dtype" in refused(f"{cache} b --teacher-dtype fp8")

    documents = {"tokens": torch.arange(80).int(), "offsets": torch.arange(0, 81, 4)}
    documents["counted"] = torch.zeros(80, dtype=torch.bool)
    save_file(documents, "docs", {"format": "fusel-documents", "version": "1"})
    generate = "generate --model teacher --tokens docs --max-new-tokens 50 --batch 2 --out"
    distill(f"{generate} x --teacher-dtype fp8")
    for flags in ("y --teacher-dtype fp8", "z"):
        distill(f"{generate} {flags}", status=1, preexec_fn=disk_with_room(2000))
    distill(f"{generate} y")
    assert Path("y").read_text() == Path("x").read_text()
    assert "another --teacher-dtype" in refused(f"{generate} z --teacher-dtype fp8")
