"""fusel-prepare gives the ids of the whole text, however it must cut it."""

import random
from pathlib import Path

import numpy as np
import pytest
from conftest import prepare
from models import TEXT, byte_level_tokenizer, save_gpt2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from fusel_prepare import hub
from fusel_prepare import text as script

draw = random.Random(0)
CHINESE = "".join(
    draw.choices("的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年", k=30000)
)
TEXTS = {
    "prose": TEXT * 5,
    "chinese": CHINESE,
    "digits": "".join(draw.choices("0123456789", k=20000)),
    "mixed": "".join(
        draw.choices(
            [" ", "\n", "   ", "a", "aaaa", "e\u0301", "🙂", "'s", "12", "<|endoftext|>"], k=15000
        )
    ),
    "runs": "x" + "a" * 5001 + " " * 3000 + TEXT,
}
CORPUS = [text[:3000] for text in TEXTS.values()]


def digits_by_three():
    tokenizer = byte_level_tokenizer("".join(CORPUS), 500)
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}|\s*\n+|\s+(?!\S)| ?\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer


def sentencepiece_like():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, max_token_length=16))
    return tokenizer


def unigram():
    """Its scores add up exactly. Otherwise the rounding of the whole text's score breaks ties."""
    tokenizer = sentencepiece_like()
    scores = random.Random(0)
    pieces = [(piece, -scores.randrange(40, 80) / 8) for piece in sorted(tokenizer.get_vocab())]
    tokenizer.model = models.Unigram(pieces, unk_id=0)
    return tokenizer


TOKENIZERS = {
    "gpt2": lambda: byte_level_tokenizer("".join(CORPUS), 500),
    "llama3": digits_by_three,
    "llama2": sentencepiece_like,
    "unigram": unigram,
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_windows_give_the_ids_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(script, "WINDOW", 1000)
    monkeypatch.setattr(script, "OVERLAP", 200)
    tokenizer = TOKENIZERS[kind]()
    for name, text in TEXTS.items():
        pieces = (text[i : i + 333] for i in range(0, len(text), 333))
        parts = list(script.tokenize(tokenizer, pieces))
        assert sum(parts, []) == tokenizer.encode(text, add_special_tokens=False).ids, name
        if name == "chinese" and kind in ("llama2", "unigram"):  # The others have long tokens.
            assert len(parts) > 15, "the windows have grown"


def test_files_as_people_save_them():
    save_gpt2("m")
    text = TEXT * 40  # It is longer than one read.
    expected = Tokenizer.from_file("m/tokenizer.json").encode(text).ids
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")):
        Path("text").write_text(text, encoding, newline=newline)
        assert prepare("--model m --text text --out ids", stderr=True) == ""
        assert np.fromfile("ids", np.uint16, offset=1024).tolist() == expected
    Path("text").write_bytes(text.encode() + b"caf\xe9 ")
    assert f"byte {len(text.encode()) + 3} is not" in prepare(
        "--model m --text text --out ids", status=1
    )
    Path("chat.jsonl").write_text('{"messages": []}\n')
    assert "JSON Lines" in prepare("--model m --text chat.jsonl --out ids", stderr=True)


def test_save_model_replaces_no_other_model():
    save_gpt2("fetched")
    for _ in range(2):
        hub.copy_model(Path("fetched"), Path("copy"))
    Path("copy/config.json").write_text("{}")
    with pytest.raises(SystemExit, match="config.json: this is not that model's"):
        hub.copy_model(Path("fetched"), Path("copy"))
