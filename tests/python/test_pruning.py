"""fusel-distill prune, and train's use of it."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import STORED, distill, log, prepare_here, read_json, refused, run, snapshot, weights
from families import CONFIGS, error, load, save_tiny
from models import CHATML, TEXT, chat, save_chat_model, write_lines
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("token_file")
PRUNE = "prune --model model --tokens tokens --max-tokens 600"
WITH_PLAIN_HEADS = [name for name in CONFIGS if name != "qwen3.5"]  # It keeps all its heads.


def logits(folder):
    with torch.no_grad():
        return load(folder)(torch.arange(60).view(2, 30) * 7 % 47).logits


def stated_kl(said):
    return float(re.search(r"KL from the original: (\S+)", said)[1])


@pytest.mark.parametrize("name", WITH_PLAIN_HEADS)
def test_every_axis_of_every_family(name):
    torch.manual_seed(0)
    save_tiny(name, "model")
    distill(f"{PRUNE} --layers 1 --ffn 16 --heads 2 --width 16 --out small")
    config = load("small").config
    ffn = config.n_inner if "gpt2" in name else config.intermediate_size
    sizes = config.num_hidden_layers, ffn, config.num_attention_heads, config.hidden_size
    assert sizes == (1, 16, 2, 16)
    tokens = torch.randint(47, (2, 40))
    save_file({"tokens": tokens}, "sample")
    run("fusel-logits", "small", "sample", "saved")
    assert error(load_file("saved/results.bin")["logits"], load("small")(tokens).logits) < 1e-5

    assert stated_kl(distill(f"{PRUNE} --size 1 --out same")) == 0
    assert logits("same").equal(logits("model"))


@pytest.mark.parametrize("name", [x for x in WITH_PLAIN_HEADS if not re.search("gpt2|longrope", x)])
def test_channels_and_heads_that_are_silent_go_without_a_trace(name):
    torch.manual_seed(0)
    config = type(CONFIGS[name]).from_dict(CONFIGS[name].to_dict() | {"rms_norm_eps": 1e-12})
    save_tiny(config, "model")
    state, size = load_file("model/model.safetensors"), getattr(config, "head_dim", None) or 8
    for key, x in state.items():
        if "embed_tokens" in key:
            x[:, 1::2] = 0
        elif "o_proj" in key or "down_proj" in key:
            x[1::2] = 0
        elif re.search(r"\.[qkv]_proj|qkv_proj", key):  # the first of the two groups of heads
            parts = x.split([4 * size, 2 * size, 2 * size]) if "qkv" in key else [x]
            for part in parts:
                part[: len(part) // 2] = 0
    save_file(state, "model/model.safetensors", {"format": "pt"})

    distill(f"{PRUNE} --width 16 --out narrow")
    assert read_json("narrow/pruning.json")["channels"] == list(range(0, 32, 2))
    assert error(logits("narrow"), logits("model")) < 1e-4
    distill(f"{PRUNE} --heads 1 --out one")
    assert {head for [head] in read_json("one/pruning.json")["heads"]} <= {2, 3}


@pytest.mark.parametrize(
    ("name", "rule"),
    [("gpt2", "width must be 8 for each head"), ("phi3 with longrope", "head_dim must be")],
)
def test_some_families_tie_the_width_to_the_heads(name, rule):
    save_tiny(name, "model")
    for flag in ("--heads 2", "--width 16"):
        assert rule in refused(f"{PRUNE} {flag} --out small")
    assert "prune needs --size" in refused(f"{PRUNE} --out small")


def test_ranked_layers_keep_the_period_of_their_kinds():
    torch.manual_seed(0)
    save_chat_model(
        "model", "gemma3", num_hidden_layers=8, layer_types=None, sliding_window_pattern=2
    )
    distill(f"{PRUNE} --layers 5 --out small")
    assert [layer % 2 for layer in read_json("small/pruning.json")["layers"]] == [0, 1, 0, 1, 0]
    assert load("small").config.layer_types == load("model").config.layer_types[:5]


def test_the_folder_is_a_chat_model_that_is_made_once():
    save_chat_model("model", "llama", num_hidden_layers=4)
    talks = [chat(TEXT[i : i + 9], TEXT[i : i + 20 + i % 30]) for i in range(60)]
    write_lines("data.jsonl", [{"messages": talk} for talk in talks])
    prepare_here("--model model --data data.jsonl --out docs")
    command = "prune --model model --tokens docs --out small --size"
    said, before = distill(command, 0.5), snapshot()
    assert hf.AutoTokenizer.from_pretrained("small").chat_template == CHATML
    scores = distill("eval --model small --teacher model --tokens docs")
    assert float(re.search(r'"kl":([^,]+)', scores)[1]) == pytest.approx(stated_kl(said), rel=0.3)

    assert distill(command, 0.5) == said and snapshot() == before
    assert "--overwrite" in refused(command, 0.7)
    assert "also an input" in refused("prune --model small --tokens docs --size 0.7 --out small")
    distill(command, 0.7, "--overwrite")
    assert snapshot() != before
    Path("small/pruning.json").write_text("{}")
    assert "did not write" in refused(command, 0.5, "--overwrite")


def test_train_prunes_as_prune_does_and_resumes_without_it():
    torch.manual_seed(0)
    save_chat_model("model", "llama", num_hidden_layers=6)
    distill("prune --model model --tokens tokens --size 0.5 --out small")
    layers = read_json("small/pruning.json")["layers"]
    kept, matched = (",".join(map(str, x)) for x in (layers, [i - 1 for i in [*layers[1:], 6]]))
    train = "train --teacher model --tokens tokens --seq-len 16 --batch 2 --lr 0.01 --warmup 0"
    train += " --schedule constant --hidden-weight 1"
    distill(f"{train} --student small --teacher-layers {matched} --steps 3 --out two-steps")
    assert f"layers {kept};" in distill(f"{train} --size 0.5 --steps 2 --out one-go", stderr=True)
    assert "pruning" not in distill("train --out one-go --resume --steps 3", stderr=True)
    assert weights("one-go") == weights("two-steps")
    assert "another --size" in refused("train --out one-go --resume --size 0.6")
    assert "need --student" in refused("train --tokens tokens --size 0.5 --out other")


def test_a_pruned_student_starts_nearer_than_evenly_spaced_layers():
    torch.manual_seed(0)
    save_chat_model("model", "llama", num_hidden_layers=5)
    train = "train --teacher model --student model --tokens tokens --steps 1 --seq-len 64"
    distill(f"{train} --layers 3 --out ranked")
    distill(f"{train} --keep-layers 0,2,4 --out even")
    assert log("ranked", "loss")[0] < 0.7 * log("even", "loss")[0]


def test_a_record_of_version_1_is_still_known():
    shutil.copytree(STORED / "runs-v1", ".", dirs_exist_ok=True)
    shutil.copytree(STORED / "pruned", "small")
    before = snapshot()
    said = distill("prune --model teacher --tokens tokens.bin --ffn 8 --out small")
    assert said == read_json("small/pruning.json")["summary"] and snapshot() == before
