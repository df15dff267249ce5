"""A model's tokenizer, and the files from which `transformers` loads the very same one."""

import functools
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import tokenizers

from . import windows
from .report import BadRecord
from .sources import first_line, require_content
from .words import Tokens, WordCache

# Both `transformers` 4 and 5 know these keys of tokenizer_config.json.
NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
OLDER_FILES = ("vocab.*", "*.model*", "*.tiktoken", "tekken.json")
# Inside a special token's text, this keeps the token from matching. It is removed after the match.
ESCAPE = f"e{secrets.token_hex(6)}0"


def read_config(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def load(folder: Path) -> tuple[Any, list[int]]:
    """Gives the tokenizer of `transformers`, and the ids at which the model stops."""
    # Without PyTorch, which is not needed here, `transformers` would advise installing it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Forked workers use the cores.
    import transformers

    if (folder / "tokenizer.json").exists():
        # The model was trained with this file. AutoTokenizer may keep only its vocabulary, and
        # split text by the rules of another family.
        loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    elif not any(path.match(name) for path in folder.iterdir() for name in OLDER_FILES):
        raise ValueError("this model has none")
    else:
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    if loaded.vocab_size <= len(loaded.all_special_ids):
        raise ValueError("this model has none")

    # A model that also sees images may keep its template with its processor.
    if not loaded.chat_template:
        loaded.chat_template = read_config(folder / "chat_template.json").get("chat_template")

    own_config = read_config(folder / "tokenizer_config.json")
    configs = [read_config(folder / name) for name in ("generation_config.json", "config.json")]

    def ids_of(key: str) -> list[int]:
        given: Any = next((x[key] for x in configs if x.get(key) is not None), [])
        return given if isinstance(given, list) else [given]

    # GPT-2 leaves its special tokens to its tokenizer's class.
    for name in ("bos_token", "eos_token"):
        token = loaded.added_tokens_decoder.get(next(iter(ids_of(f"{name}_id")), None))
        if name not in own_config and token:
            setattr(loaded, name, getattr(loaded, name) or token.content)
    # DeepSeek asks for its BOS only in this key, which `transformers` 5 no longer reads.
    if (
        own_config.get("add_bos_token")
        and loaded.bos_token
        and not loaded.num_special_tokens_to_add()
    ):
        loaded.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            [loaded.bos_token, "$A"], special_tokens=[(loaded.bos_token, loaded.bos_token_id)]
        )
    eos = [] if loaded.eos_token is None else [loaded.eos_token_id]
    return loaded, list(dict.fromkeys(eos + ids_of("eos_token_id")))


def portable_config(loaded: Any) -> dict[str, Any]:
    named = {key: x for key, x in loaded.special_tokens_map.items() if isinstance(x, str)}
    pre_tokenizer = loaded.backend_tokenizer.pre_tokenizer
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{key: named[key] for key in NAMED_TOKENS if key in named},
        "extra_special_tokens": {key: named[key] for key in sorted(named.keys() - NAMED_TOKENS)},
        # `transformers` 4 would turn this off, and give a causal model token_type_ids.
        "add_prefix_space": getattr(pre_tokenizer, "add_prefix_space", False),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "model_max_length": loaded.model_max_length,
        "padding_side": loaded.padding_side,
    }


class Tokenizer:
    def __init__(self, folder: Path, name: str, chat_template: str | None = None) -> None:
        if not hasattr(tokenizers.Tokenizer, "encode"):
            raise SystemExit(
                "tokenizers 1 does not give the places of tokens; run: pip install 'tokenizers<1'"
            )
        for path in folder.glob("tokenizer*"):
            require_content(path)
        try:
            self.hf, self.eos_ids = load(folder)
            self.backend: tokenizers.Tokenizer = self.hf.backend_tokenizer
        except Exception as error:  # `transformers` raises many kinds, which vary by version.
            raise SystemExit(
                f"{folder}: its tokenizer does not load: {first_line(error)}"
            ) from None
        self.name = name
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = False
        if chat_template is not None:
            self.hf.chat_template = chat_template

        self.files: dict[str, bytes] = {
            "tokenizer.json": self.backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(portable_config(self.hf), indent=2).encode(),
        }
        templates = self.hf.chat_template or {}
        if isinstance(templates, str):
            templates = {"default": templates}
        for key, template in sorted(templates.items()):
            stem = "chat_template" if key == "default" else f"additional_chat_templates/{key}"
            self.files[f"{stem}.jinja"] = template.encode()

        self.templates = "".join(templates.values())

        # What the tokenizer puts before every plain text is nothing, or as a rule its BOS.
        probe = self.backend.encode("a")
        self.prefix: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        self.bos_id: int | None = self.prefix[0] if self.prefix else self.hf.bos_token_id
        # A post-processor may also trim the tokens' offsets.
        self.backend.post_processor = None

        self.words = WordCache(self.backend)

        added = self.backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special_ids = {id for id, token in added.items() if token.special}
        special = (re.escape(self.added[id]) for id in self.special_ids if self.added[id][1:])
        self.special = re.compile("|".join(special) or "(?!)")

    def escape(self, text: str) -> str:
        """The text, in which `encode` will find no special token."""
        count = 1
        while count:  # One token's text may hold another's.
            text, count = self.special.subn(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        return text

    @functools.cached_property
    def unescaping(self) -> WordCache:
        whole = json.loads(self.backend.to_str())
        for token in whole["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
        steps += [whole["normalizer"]] if whole["normalizer"] else []
        whole["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return WordCache(tokenizers.Tokenizer.from_str(json.dumps(whole)))

    def encode(self, text: str) -> Tokens:
        """Adds no BOS. Raises UnicodeEncodeError for half of a surrogate pair."""
        text.encode()
        if ESCAPE not in text:
            return windows.encode(self.words, text)
        tokens = windows.encode(self.unescaping, text)
        for id, start, end in zip(*tokens, strict=True):
            # A vocabulary may have a special token as an ordinary piece too.
            if id in self.special_ids and ESCAPE in text[start:end]:
                raise BadRecord(f"this tokenizer cannot spell {self.added[id]!r} as text")
        return tokens
