"""fusel-prepare gives the ids of the whole text, however it must cut it."""

import gzip
import random
from pathlib import Path

import numpy as np
import pytest
from conftest import prepare, prepare_here
from models import END, TEXT, byte_level_tokenizer, save_chat_tokenizer, save_gpt2
from prepared import notes
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

from fusel_prepare import windows
from fusel_prepare.words import PROBE, WordCache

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
    monkeypatch.setattr(windows, "WINDOW", 1000)
    monkeypatch.setattr(windows, "OVERLAP", 200)
    tokenizer = TOKENIZERS[kind]()
    for name, text in TEXTS.items():
        pieces = (text[i : i + 333] for i in range(0, len(text), 333))
        parts = [part.ids.tolist() for part in windows.tokenize(WordCache(tokenizer), pieces)]
        assert sum(parts, []) == tokenizer.encode(text, add_special_tokens=False).ids, name
        if name == "chinese" and kind in ("llama2", "unigram"):  # The others have long tokens.
            assert len(parts) > 15, "the windows have grown"


BITS = [
    *" " * 6,
    *"\n\n\t\r,.:(\"'/>_-[▁ab1é你🙂\u0301\xa0\0",
    "the",
    "Line",
    "'s",
    "<x>",
    "<y>",
    "(z",
]
LLAMA3 = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre_tokenizers.ByteLevel(False, use_regex=False)
# The normalizer, the pre-tokenizer, and whether words are cached.
RULES = {
    "gpt2": (None, pre_tokenizers.ByteLevel(False), True),
    "roberta": (None, pre_tokenizers.ByteLevel(True), True),
    "llama3": (
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3), "isolated"), BYTES]),
        True,
    ),
    "llama2": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
        True,
    ),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), True),
    "tokens with spaces": (None, BYTES, None),
    "a token that must be a whole word": (None, pre_tokenizers.ByteLevel(False), False),
    "a normalizer that removes": (normalizers.BertNormalizer(), BYTES, False),
}


@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize("size", [270, 600])
def test_words_that_were_seen_before_give_the_same_tokens(kind, size):
    draw = random.Random(0)
    texts = ["".join(draw.choices(BITS, k=draw.randrange(30))) for _ in range(3000)]
    normalizer, pre_tokenizer, is_cached = RULES[kind]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    is_bytes = kind not in ("llama2", "mistral")
    tokenizer.decoder = decoders.ByteLevel() if is_bytes else decoders.Metaspace()
    # SentencePiece learns no token with a space inside a word, though it does not split there.
    corpus = texts if is_bytes else [f" {word}" for text in texts for word in text.split(" ")]
    corpus = corpus if is_bytes else [text.replace("▁", "") for text in corpus]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_bytes else list("".join(BITS) + PROBE)
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet)
    )
    tokenizer.add_tokens(
        [AddedToken("<x>", rstrip=True), AddedToken("(z", single_word="word" in kind)]
    )
    tokenizer.add_special_tokens([AddedToken("<y>", lstrip=True)])
    words = WordCache(tokenizer)
    for text in texts:
        whole, (ids, starts, ends) = tokenizer.encode(text), words.encode(text)
        assert ids.tolist() == whole.ids, text
        assert list(zip(starts, ends, strict=True)) == whole.offsets, text
    if is_cached is not None and size == 270:
        assert words.is_on == is_cached


def test_no_cut_falls_where_a_token_joins_two_words():
    characters = sorted(set(PROBE.replace(" ", "▁") + "wz"))
    merges = [("w", "▁"), ("w▁", "z"), ("z", ",")]
    vocabulary = {x: i for i, x in enumerate([*characters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    tokenizer.decoder = decoders.Metaspace()
    words = WordCache(tokenizer)
    assert words.is_on
    assert words.encode("a w z a z, w, z").ids.tolist() == tokenizer.encode("a w z a z, w, z").ids


def stream(path):
    return np.fromfile(path, np.uint16, offset=1024).tolist()


def test_files_as_people_save_them(capsys):
    save_gpt2("m")
    text = TEXT * 60  # It is several windows long, so workers share it.
    expected = Tokenizer.from_file("m/tokenizer.json").encode(text).ids
    command = "--model m --text text --out ids --overwrite"
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")):
        Path("text").write_text(text, encoding, newline=newline)
        prepare_here(command)
        assert stream("ids") == expected
    Path("text").write_bytes(gzip.compress(text.encode()))
    prepare_here(command)
    assert stream("ids") == expected and "bos_id" not in notes("ids")
    assert prepare("--model m --text /dev/stdin --out piped", input=text, stderr=True) == ""
    assert stream("piped") == expected

    Path("text").write_bytes(text.encode() + b"caf\xe9 ")
    with pytest.raises(SystemExit, match=f"text: byte {len(text.encode()) + 3} is not"):
        prepare_here(command)
    Path("text").write_text('{"messages": []}\n')
    prepare_here(command)
    assert "JSON Lines" in capsys.readouterr().err


def test_a_stream_names_its_bos_and_holds_none():
    tokenizer = save_chat_tokenizer("m")
    Path("text").write_text(f"{END}{TEXT}<|im_end|>{END}Line")
    prepare_here("--model m --text text --out ids --held-out held")
    expected = tokenizer.encode(f"{TEXT}<|im_end|>Line", add_special_tokens=False)
    cut = len(expected) - len(expected) // 10
    assert (stream("ids"), stream("held")) == (expected[:cut], expected[cut:])
    for name in ("ids", "held"):
        assert Path(name).read_bytes()[256:].startswith(b'{"format": "fusel-tokens"')
        assert (notes(name)["version"], notes(name)["bos_id"]) == (2, 0)


def test_save_model_copies_a_whole_model_and_replaces_no_other():
    save_gpt2("m")
    for _ in range(2):
        prepare_here("--model m --save-model copy")
    assert Path("copy/model.safetensors").read_bytes() == Path("m/model.safetensors").read_bytes()
    Path("copy/config.json").write_text("{}")
    with pytest.raises(SystemExit, match="config.json: this is not that model's"):
        prepare_here("--model m --save-model copy")
    Path("m/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SystemExit, match="model.safetensors: this is a Git LFS pointer"):
        prepare_here("--model m --save-model other")
    Path("m/model.safetensors").rename("m/pytorch_model.bin")
    with pytest.raises(SystemExit, match="no other weights, such as pytorch_model.bin"):
        prepare_here("--model m --save-model other")
    assert not Path("other").exists()
