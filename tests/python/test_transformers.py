"""Against transformers: on tiny random models, and on the folders in FUSEL_REAL_MODELS."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from conftest import ROOT, distill, prepare_here, read_json, refused, run
from families import CONFIGS, EVERY, LLAMA, LLAMA3_ROPE, LONGROPE, YARN, error, load, save_tiny
from models import chat, edit_json, save_chat_tokenizer, write_lines
from safetensors.torch import load_file, save_file, save_model
from tokenizers import Tokenizer, models, pre_tokenizers

QWEN_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 70}
FOUR_PAIRS = LONGROPE | {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 5.0, 9.0, 9.0]}


def compare(folder, time=270, documents=None):
    """With `documents`, each row is filled by sequences of those lengths."""
    model = load(folder)
    tokens = torch.randint(model.config.vocab_size, (2, time))
    packing = {"documents": torch.tensor(2 * documents)} if documents else {}
    save_file({"tokens": tokens} | packing, "tokens")
    run("fusel-logits", folder, "tokens", "saved")

    def logits_of(model):
        return torch.cat([model(part).logits for part in tokens.split(documents or time, 1)], 1)

    ours, theirs = load_file("saved/results.bin"), logits_of(model)
    errors = {
        "logits": error(ours["logits"], theirs),
        "saved": error(logits_of(load("saved")), ours["logits"]),
    }
    if "moe" not in model.config.model_type:
        torch.nn.functional.cross_entropy(theirs[:, :-1].mT, tokens[:, 1:]).backward()
        named = dict(model.named_parameters())
        for name, p in named.items():  # A small norm could hide among the large matrices.
            assert "k_proj.bias" in name or "c_attn" in name or error(ours[name], p.grad) < 1e-3, (
                name
            )
        gradients = [(ours[name].flatten(), p.grad.flatten()) for name, p in named.items()]
        errors["gradients"] = error(*map(torch.cat, zip(*gradients, strict=True)))
    print(folder, errors)
    assert max(errors.values()) < 1e-4


@pytest.mark.parametrize("name", EVERY)
def test_tiny_models(name):
    torch.manual_seed(0)
    save_tiny(name, "model", max_shard_size="20KB" if "llama" in name else "1GB")
    compare("model")
    compare("model", 100, documents=[70, 1, 2, 27])


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {}},
        {"original_max_position_embeddings": 32},
        {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 50.0, "rope_parameters": {"rope_type": "default"}},
        {"rope_parameters": {k: v for k, v in LLAMA3_ROPE.items() if "original" not in k}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 1.4}},
        {"rope_scaling": YARN | {"factor": None}},
        # The next four stretch a context that is shorter than the 270 tokens, or just as long.
        {"max_position_embeddings": 70, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"max_position_embeddings": 70, "rope_scaling": QWEN_YARN},
        {"max_position_embeddings": 70, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"max_position_embeddings": 270, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": FOUR_PAIRS | {"original_max_position_embeddings": 270}},
        {"rope_scaling": FOUR_PAIRS | {"original_max_position_embeddings": 269, "factor": 3.0}},
    ],
    ids=str,
)
def test_each_way_to_write_rope(fields):
    torch.manual_seed(0)
    save_tiny("llama 3", "model")
    edit_json("model/config.json", lambda config: config.update(fields))
    compare("model")


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "mistral",
        "smollm3",
        "phi3",
        "olmo2",
        "granite",
        "gemma3_text",
        "olmo3",
        "ministral3",
        "qwen3_5_text",
    ],
)
def test_missing_fields_take_the_familys_defaults(family):
    sizes = {k: LLAMA[k] for k in ("hidden_size", "intermediate_size")} | {"num_hidden_layers": 6}
    if family not in ("smollm3", "phi3"):  # Their padding token needs the whole vocabulary.
        sizes["vocab_size"] = 97
    if family in ("mistral", "phi3", "olmo2", "olmo3", "granite"):
        sizes["hidden_size"] = 64
    torch.manual_seed(0)
    save_tiny(hf.AutoConfig.for_model(family, **sizes), "model")
    Path("model/config.json").write_text(json.dumps(sizes | {"model_type": family}))
    compare("model", time=40)


def test_configs_as_they_were_published():
    """These have the fields of transformers 4."""
    torch.manual_seed(0)
    factors = {key: value for key, value in LONGROPE.items() if key != "rope_type"}
    for name, fields in {
        "phi3 with longrope": {
            "rope_scaling": factors | {"type": "su"},
            "partial_rotary_factor": 0.75,
            "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
        },
        "gemma3": {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_theta": 300,
            "rope_local_base_freq": 40,
            "sliding_window_pattern": 2,
        },
        "qwen2 with a window": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    }.items():
        save_tiny(name, "model")
        config = read_json("model/config.json")
        del config["rope_parameters"]
        config.pop("layer_types", None)
        Path("model/config.json").write_text(json.dumps(config | fields))
        compare("model")


SLIDING = {"sliding_window": 20, "use_sliding_window": True}
LAYERED = {
    "gemma3_text": {"sliding_window": 20, "sliding_window_pattern": 3, "head_dim": 8},
    "smollm3": {"no_rope_layer_interval": 3, "pad_token_id": 0},
    "qwen3": SLIDING | {"max_window_layers": 3, "head_dim": 8},
}


@pytest.mark.parametrize(
    ("family", "kept", "rule"),
    [
        ("gemma3_text", "0,2,3,5", 2),
        ("gemma3_text", "0,1,3,4", 5),
        ("gemma3_text", "2,3,5", None),
        ("smollm3", "0,2,3,5", 2),
        ("smollm3", "2,3,5", None),
        ("qwen3", "0,4,5", 1),
        ("qwen3", "0,1", 2),
        ("qwen3", "5,0", None),
    ],
)
def test_the_rules_in_a_config_are_true_of_the_kept_layers(family, kept, rule, token_file):
    sizes = LLAMA | {"num_hidden_layers": 6}
    save_tiny(hf.AutoConfig.for_model(family, **sizes, **LAYERED[family]), "whole")
    command = "train --tokens tokens --student whole --seq-len 16 --batch 1 --steps 1 --out part"
    distill(command, "--keep-layers", kept)
    compare("part", time=40)

    config, whole = read_json("part/config.json"), load("whole").config
    rules = {"_sliding_window_pattern", "sliding_window_pattern"} & config.keys()
    rules = rules or {"no_rope_layer_interval" if family == "smollm3" else "max_window_layers"}
    assert {config.get(key) for key in rules} == {rule}
    key = "no_rope_layers" if family == "smollm3" else "layer_types"
    listed = config.pop(key)
    assert listed == [getattr(whole, key)[int(i)] for i in kept.split(",")]
    if rule is not None:  # A reader that goes by the rule alone finds the same layers.
        assert getattr(type(whole).from_dict(config), key) == listed


def test_generation_goes_past_the_context_of_dynamic_rope():
    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10.0}
    sizes = LLAMA | {"vocab_size": 320, "max_position_embeddings": 24, "initializer_range": 0.3}
    save_tiny(hf.LlamaConfig(**sizes, rope_parameters=rope, eos_token_id=None), "model")
    save_chat_tokenizer("model")
    write_lines("data", [{"messages": chat("page " * count, "No.")} for count in (1, 12)])
    prepare_here("--model model --data data --out docs")
    distill("generate --model model --tokens docs --max-new-tokens 30 --temperature 0 --out out")
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert sorted(len(line["prompt"]) > 24 for line in lines) == [False, True]
    for line in lines:
        prompt, count = torch.tensor([line["prompt"]]), len(line["completion"])
        theirs = load("model").generate(prompt, max_new_tokens=count, do_sample=False)
        assert theirs[0].tolist() == line["prompt"] + line["completion"]
        assert theirs.shape[1] > 30


@pytest.mark.skipif("FUSEL_TRANSFORMERS4" not in os.environ, reason="needs transformers 4")
def test_saved_models_give_the_same_logits_in_transformers_4():
    torch.manual_seed(0)
    save_file({"tokens": torch.randint(97, (1, 70))}, "tokens")
    # It has no classes for the newest families.
    names = [name for name in CONFIGS if name not in ("ministral3", "qwen3.5")]
    for name in names:
        save_tiny(name, "model")
        run("fusel-logits", "model", "tokens", name)
    check = """
import sys, transformers as hf
from safetensors.torch import load_file
for folder in sys.argv[1:]:
    model = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    theirs = model(load_file("tokens")["tokens"]).logits
    ours = load_file(folder + "/results.bin")["logits"]
    assert (ours - theirs).norm() < 1e-4 * theirs.norm(), folder
"""
    older = os.environ | {"PYTHONPATH": os.environ["FUSEL_TRANSFORMERS4"]}
    run(sys.executable, "-c", check, *names, env=older)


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
    prepare = [ROOT / "tools/distill/prepare.py", "--model", "teacher", "--text", "text"]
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
