"""Against transformers: on tiny random models, and on the folders in FUSEL_REAL_MODELS."""

import json
import os
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from conftest import ROOT, distill, refused, run
from models import edit_json
from safetensors.torch import load_file, save_file, save_model
from tokenizers import Tokenizer, models, pre_tokenizers

GPT2 = {
    "vocab_size": 97,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
CONFIGS = {
    "gpt2": hf.GPT2Config(**GPT2),
    "gpt2 unusual": hf.GPT2Config(
        **GPT2,
        n_inner=24,
        activation_function="relu",
        scale_attn_weights=False,
        tie_word_embeddings=False,
    ),
    "llama": hf.LlamaConfig(**LLAMA),
    "llama 3": hf.LlamaConfig(**LLAMA, rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True),
    "llama unusual": hf.LlamaConfig(
        **LLAMA,
        head_dim=6,
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
    ),
    "llama with padding": hf.LlamaConfig(**LLAMA, pad_token_id=5),
    "qwen2": hf.Qwen2Config(**LLAMA, pad_token_id=96),
}


def load(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def save_tiny(name, folder, **options):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name])
    for parameter in model.parameters():  # so that no bias is 0 and no norm is 1
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def compare(folder):
    model = load(folder)
    tokens = torch.randint(model.config.vocab_size, (2, 270))
    save_file({"tokens": tokens}, "tokens")
    run("fusel-logits", folder, "tokens", "saved")
    ours, theirs = load_file("saved/results.bin"), model(tokens, labels=tokens)
    theirs.loss.backward()
    gradients = [(ours[name].flatten(), p.grad.flatten()) for name, p in model.named_parameters()]
    errors = {
        "logits": error(ours["logits"], theirs.logits),
        "gradients": error(*map(torch.cat, zip(*gradients, strict=True))),
        "saved": error(load("saved")(tokens).logits, ours["logits"]),
    }
    print(folder, errors)
    assert max(errors.values()) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_models(name):
    torch.manual_seed(0)
    save_tiny(name, "model", max_shard_size="20KB" if "llama" in name else "1GB")
    compare("model")


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {}},
        {"original_max_position_embeddings": 32},
        {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {k: v for k, v in LLAMA3_ROPE.items() if "original" not in k}},
    ],
    ids=str,
)
def test_each_way_to_write_rope(fields):
    torch.manual_seed(0)
    save_tiny("llama 3", "model")
    edit_json("model/config.json", lambda config: config.update(fields))
    compare("model")


@pytest.mark.parametrize("name", ["gpt2", "llama 3"])
def test_tied_weights_as_safetensors_saves_them(name):
    torch.manual_seed(0)
    save_tiny(name, "model")
    save_model(load("model"), "tied", {"format": "pt"})
    os.replace("tied", "model/model.safetensors")
    assert "lm_head.weight" in load_file("model/model.safetensors")
    compare("model")


def test_a_student_that_transformers_would_refuse_is_refused_at_the_start(token_file):
    config = LLAMA | {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 4}
    with pytest.raises(Exception, match="not a multiple"):
        hf.LlamaConfig(**config)
    with open("config.json", "w") as file:
        json.dump(config | {"model_type": "llama"}, file)
    assert "num_attention_heads" in refused("train --tokens tokens --student config.json --out run")


@pytest.mark.parametrize("folder", os.environ.get("FUSEL_REAL_MODELS", "").split())
def test_real_models(folder):
    torch.manual_seed(0)
    compare(folder)


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"é{i}": i for i in range(97)}, "é0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    return tokenizer


def test_from_text_to_a_student_that_transformers_scores_alike():
    torch.manual_seed(0)
    save_tiny("gpt2", "teacher")
    word_tokenizer().save("teacher/tokenizer.json")
    ids = torch.randint(97, (1000,))
    with open("text", "w", encoding="utf-8-sig") as file:
        file.write(" ".join(f"é{i}" for i in ids.tolist()))
    prepare = [ROOT / "examples/prepare.py", "--model", "teacher", "--text", "text"]
    run(sys.executable, *prepare, "--out", "train", "--held-out", "held")
    assert np.fromfile("train", np.uint16, offset=1024).tolist() == ids[:900].tolist()

    distill("cache --teacher teacher --tokens train --out cache --seq-len 30 --top-k 5")
    teacher, shard = load("teacher"), load_file("cache/shard-00000.safetensors")
    top = teacher(ids[:900].view(-1, 30)).logits.log_softmax(-1).flatten(0, 1).topk(5)
    assert shard["ids"].tolist() == top.indices.tolist()
    assert error(shard["logprobs"], top.values) < 1e-5
    assert error(shard["tail_logprob"].exp(), 1 - top.values.exp().sum(-1)) < 1e-5

    distill("train --cache cache --out student --layers 1 --width 16 --steps 20")
    scores = json.loads(
        distill("eval --model student --teacher teacher --tokens held --seq-len 40")
    )
    windows = [window[None] for window in ids[900:].split(40)]
    q, p = (
        torch.cat([model(w).logits[0, :-1] for w in windows]).log_softmax(-1)
        for model in (load("student"), teacher)
    )
    labels = torch.cat([w[0, 1:] for w in windows])
    nll = torch.nn.functional.nll_loss(q, labels)
    expected = {
        "nll": nll.item(),
        "perplexity": nll.exp().item(),
        "tokens": 97,
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
    }
    assert scores == pytest.approx(expected, rel=1e-4)


def test_the_pytorch_example_brings_a_student_closer():
    torch.manual_seed(0)
    save_tiny("gpt2", "teacher")
    hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)).save_pretrained("new")
    hf.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer()).save_pretrained("teacher")
    with open("text", "w", encoding="utf-8") as file:
        file.write(" ".join(f"é{i % 11}" for i in range(500)))
    flags = "text --teacher teacher --student new --steps 30 --seq-len 16 --lr 0.01"
    run(sys.executable, ROOT / "examples/distill_transformers.py", *flags.split())

    tokens = torch.arange(16)[None] % 11
    before, after = (load(name)(tokens, labels=tokens).loss for name in ("new", "student"))
    assert after < before / 2
