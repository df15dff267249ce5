"""Tiny models with a real kind of tokenizer."""

import json
from pathlib import Path

import torch
import transformers as hf
from families import EVERY, save_tiny
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXT = "".join(f"Line {i * 37 % 101} of the café's {i % 7}th page.\n" for i in range(200))
END = "<|endoftext|>"
STOP = 301  # This is <|im_end|> in save_chat_tokenizer().


def byte_level_tokenizer(text=TEXT, size=300):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def save_gpt2(folder, vocab_size=320):
    """It is laid out as openai-community/gpt2 is, whose tokenizer_config.json names no class."""
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64}
    hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder
    )
    tokenizer = byte_level_tokenizer()
    tokenizer.save(f"{folder}/tokenizer.json")
    tokenizer.model.save(str(folder))
    Path(folder, "tokenizer_config.json").write_text('{"model_max_length": 64}')


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_chat_tokenizer(folder, template=CHATML):
    """Its ids are below 320, and it starts a plain text with END."""
    backend = byte_level_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"])
    backend.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END, eos_token="<|im_end|>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_chat_model(folder, family="qwen3", **changes):
    fields = EVERY[family].to_dict() | {"vocab_size": 320, "eos_token_id": STOP} | changes
    save_tiny(type(EVERY[family]).from_dict(fields), folder)
    save_chat_tokenizer(folder)


def chat(*contents):
    return [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in enumerate(contents)]


def write_lines(path, records):
    Path(path).write_text(
        "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8"
    )


def read_documents(path):
    """The ids of each, and whether they count."""
    found = load_file(path)
    lengths = found["offsets"].diff().tolist()
    return list(
        zip(found["tokens"].long().split(lengths), found["counted"].split(lengths), strict=True)
    )
