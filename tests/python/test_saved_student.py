"""A saved student loads, tokenizes, stops and chats as its source did."""

import json
import os
import sys
from pathlib import Path

import pytest
import transformers as hf
from conftest import distill, read_json, run
from models import END, TEXT, save_gpt2
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("token_file")
SHORT = "--seq-len 16 --steps 1"
PROBE = """
import json, sys, torch, transformers as hf
found = []
for folder in sys.argv[2:]:
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(sys.argv[1]).input_ids
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    uses = [ids, len(tokenizer), tokenizer.eos_token, model.generation_config.eos_token_id, chat]
    found.append({"uses": uses, "logits": model(torch.tensor([ids])).logits[0, -1].tolist()})
print(json.dumps(found))
"""


def test_students_behave_as_their_teacher_in_both_versions_of_transformers():
    save_gpt2("teacher")
    Path("teacher/generation_config.json").unlink()
    Path("teacher/chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    rope = {"rope_type": "linear", "factor": 4, "rope_theta": 50}
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = {"model_type": "llama", "vocab_size": 320, "initializer_range": 0.5, **sizes}
    Path("config.json").write_text(json.dumps(config | {"rope_parameters": rope}))
    distill("cache --teacher teacher --tokens tokens --seq-len 16 --out cache")
    distill(f"train {SHORT} --teacher teacher --tokens tokens --layers 1 --width 8 --out live")
    distill(f"train {SHORT} --cache cache --student config.json --out cached")
    distill("export --run cached --out exported")
    distill(f"train {SHORT} --tokens tokens --vocab-size 320 --layers 1 --width 8 --out plain")
    distill("export --run plain --tokenizer teacher --out later")

    logits = []
    for path in ["", *os.environ.get("FUSEL_TRANSFORMERS4", "").split()]:
        folders = ["teacher", "live", "cached", "exported", "later"]
        found = run(
            sys.executable, "-c", PROBE, TEXT[:60], *folders, env=os.environ | {"PYTHONPATH": path}
        )
        teacher, *students = json.loads(found)
        assert teacher["uses"][2:] == [END, 0, f"a{END}"]
        assert [student["uses"] for student in students] == [teacher["uses"]] * 4
        logits.append(students[1]["logits"])
    assert logits[-1] == pytest.approx(logits[0], abs=1e-4)


def test_a_students_own_files_are_all_kept():
    save_gpt2("teacher")
    save_gpt2("student")
    Path("student/tokenizer.json").unlink()
    Path("student/additional_chat_templates").mkdir()
    for name, content in {
        "generation_config.json": b'{"eos_token_id": [2, 9]}',
        "tokenizer.model": b"\xff\x00",
        "added_tokens.json": b"{}",
        "additional_chat_templates/tools.jinja": b"x",
    }.items():
        Path("student", name).write_bytes(content)
    distill(f"train {SHORT} --teacher teacher --student student --tokens tokens --out run")
    distill("export --run run --out exported")
    for path in Path("student").rglob("*.*"):
        name = path.relative_to("student")
        if str(name) not in ("config.json", "model.safetensors"):
            assert (
                Path("run", name).read_bytes()
                == Path("exported", name).read_bytes()
                == path.read_bytes()
            )
    assert not Path("run/tokenizer.json").exists()
    assert hf.GenerationConfig.from_pretrained("run").eos_token_id == [2, 9]


# mlx-lm and llama.cpp's converter require these, or have other defaults than transformers.
SHARED = "vocab_size tie_word_embeddings architectures torch_dtype"
LLAMA = (
    f"{SHARED} hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim "
    "num_key_value_heads max_position_embeddings rms_norm_eps rope_theta rope_scaling hidden_act"
)
NEEDED = {
    "gpt2": f"{SHARED} n_ctx n_positions n_embd n_head n_layer layer_norm_epsilon "
    "activation_function",
    "llama": f"{LLAMA} attention_bias mlp_bias",
    "qwen2": LLAMA,
}


@pytest.mark.parametrize("family", NEEDED)
def test_the_folder_suits_other_readers(family):
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 32}
    Path("c.json").write_text(json.dumps({"model_type": family, **sizes}))
    distill(f"train {SHORT} --batch 1 --tokens tokens --student c.json --out run")
    config, defaults = (
        read_json("run/config.json"),
        hf.AutoConfig.for_model(family, **sizes).to_dict(),
    )
    assert set(NEEDED[family].split()) <= set(config)
    assert all(
        config[key] == x
        for key, x in defaults.items()
        if key in NEEDED[family].split() and x is not None
    )
    # vLLM loads every safetensors file, unless an index lists the ones to load.
    index = read_json("run/model.safetensors.index.json")["weight_map"]
    assert index == dict.fromkeys(load_file("run/model.safetensors"), "model.safetensors")
