"""Text models inside a wrapper that sees images, mixtures of experts, and Qwen3.5 as a student."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import distill, log, read_json, refused, run
from families import CONFIGS, EVERY, MIXTURES, error, load, save_tiny
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("token_file")
READ = "--tokens tokens --seq-len 16"
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
SIGHT |= {"num_attention_heads": 2, "image_size": 16}
QWEN_SIGHT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3", "gemma3", {"vision_config": SIGHT, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral3", "mistral", {"vision_config": SIGHT}),
    "ministral3": ("mistral3", "ministral3", {"vision_config": SIGHT}),
    "qwen3.5": ("qwen3_5", "qwen3.5", {"vision_config": QWEN_SIGHT, "tie_word_embeddings": True}),
    "qwen3.5 moe": ("qwen3_5_moe", "qwen3.5 moe", {"vision_config": QWEN_SIGHT}),
}


def save_wrapped(name, changes=None, **options):
    torch.manual_seed(0)
    kind, inner, fields = WRAPPERS[name]
    text = EVERY[inner].to_dict()
    config = hf.AutoConfig.for_model(kind, text_config=text, **fields | (changes or {}))
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("model", **options)
    return model


def assert_same_logits(model):
    tokens = torch.randint(20, 97, (2, 50))
    save_file({"tokens": tokens}, "sample")
    run("fusel-logits", "model", "sample", "saved")
    expected = model(input_ids=tokens).logits
    assert error(load_file("saved/results.bin")["logits"], expected) < 1e-4
    assert error(load("saved")(tokens).logits, expected) < 1e-4


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_text_model_of_a_wrapper(name, as_published):
    assert_same_logits(save_wrapped(name, save_original_format=as_published))


def test_a_head_of_its_own_is_not_tied_by_the_wrappers_default():
    model = save_wrapped("mistral3", {"tie_word_embeddings": False})
    config = read_json("model/config.json")
    del config["tie_word_embeddings"]
    Path("model/config.json").write_text(json.dumps(config))
    assert_same_logits(model)
    distill(f"train --student model --teacher model {READ} --steps 1 --out run")
    assert log("run", "soft")[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_wrapped_model_is_pruned_and_taught_by_itself(name):
    save_wrapped(name)
    distill(f"train --student model --teacher model --ffn 8 {READ} --steps 30 --out run")
    assert load("run").config.intermediate_size == 8
    assert sum(log("run", "soft")[-5:]) < sum(log("run", "soft")[:5])


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_teaches_and_is_refused_as_a_student(name):
    torch.manual_seed(0)
    save_tiny(name, "model")
    distill(f"cache --teacher model {READ} --top-k 5 --out cache")
    shard = load_file("cache/shard-00000.safetensors")
    top = load("model")(shard["tokens"][None, :16].long()).logits[0].log_softmax(-1).topk(5)
    assert error(shard["logprobs"][:15], top.values[:15]) < 1e-5
    distill(f"train --teacher model {READ} --layers 1 --width 16 --steps 2 --out run")
    for command in ("train --student", "train --layers 1 --student", "prune --layers 1 --model"):
        said = refused(f"{command} model --tokens tokens --out small")
        assert "mixture of experts can only teach" in said


def test_qwen3_5_is_pruned_by_layers_neurons_and_width():
    torch.manual_seed(0)
    fields = {"num_hidden_layers": 9, "layer_types": None, "full_attention_interval": 3}
    save_tiny(hf.Qwen3_5TextConfig.from_dict(CONFIGS["qwen3.5"].to_dict() | fields), "model")
    command = "prune --model model --tokens tokens --max-tokens 300 --out small"
    assert "only by layers, neurons and width" in refused(command, "--heads", 2)
    assert "without a layer of full_attention" in refused(command, "--layers", 2)
    said = refused(f"train --student model --keep-layers 0,1 {READ} --out run")
    assert "without a layer of full_attention" in said
    distill(command, "--layers", 6, "--ffn", 16, "--width", 24)
    assert load("small").config.layer_types == load("model").config.layer_types[:6]
    assert [layer % 3 == 2 for layer in read_json("small/pruning.json")["layers"]] == [0, 0, 1] * 2


def test_a_new_student_has_a_wrapped_teachers_positions():
    model = save_wrapped("qwen3.5")
    distill(f"train --teacher model {READ} --layers 1 --width 16 --steps 1 --out run")
    positions = model.config.text_config.max_position_embeddings
    assert read_json("run/config.json")["max_position_embeddings"] == positions


def test_an_unknown_family_is_told_both_ways_round():
    Path("config.json").write_text('{"model_type": "mamba"}')
    said = refused(f"train --student config.json {READ} --out run")
    assert "fusel.hf" in said and "fusel-distill import" in said
