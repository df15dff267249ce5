"""From a record to its tokens, which of them count, and its prompt."""

import functools
import itertools
import json
from array import array
from typing import Any

from .formats import Document
from .layouts import Conversation, Ids, Record, Text, read_layout
from .report import BadRecord, LeftOut
from .template import Template, map_strings
from .tokenizer import Tokenizer
from .turns import Turns
from .words import Tokens

UNFINISHED = "unfinished completions were left out; --keep-unfinished keeps them"


def shared_length(a: Any, b: Any) -> int:
    """Of the prefix that two strings or two lists share. Slices compare faster than a loop."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low


def document(ids: list[int], counted: bytes, prompt: list[int]) -> Document:
    shared = shared_length(ids, prompt)
    return Document(array("i", ids), counted, shared, array("i", prompt[shared:]))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, count_all: bool, keep_unfinished: bool) -> None:
        self.tokenizer, self.count_all, self.keep_unfinished = tokenizer, count_all, keep_unfinished
        self.template = Template(tokenizer.hf)
        self.turns = functools.lru_cache(64)(
            lambda tools, options: Turns(self.template, tokenizer, tools, json.loads(options))
        )
        self.recent_ids = functools.lru_cache(8)(lambda text: tokenizer.encode(text).ids.tolist())
        self.stop_ids = tokenizer.eos_ids
        if tokenizer.templates:
            both = self.turns(False, "{}").stop_ids + self.turns(True, "{}").stop_ids
            self.stop_ids = list(dict.fromkeys(both))

    def __call__(self, record: Record) -> Document:
        layout = read_layout(record)
        if not self.keep_unfinished and self.is_unfinished(record, layout):
            raise LeftOut(UNFINISHED)
        if isinstance(layout, Conversation):
            found = self.conversation(layout)
            # A template can use only a field that it names.
            given = [key for message in layout.messages for key in message.others]
            given += ["tools"] * bool(layout.tools) + list(layout.options)
            record.unused.update(key for key in given if key not in self.tokenizer.templates)
        elif isinstance(layout, Text):
            found = self.plain(*layout)
        else:
            found = document(layout.ids, bytes(layout.counted), layout.ids[: layout.prompt_length])
        if not found.ids:
            raise LeftOut("empty records were left out")
        # Nothing predicts a document's first token.
        rest = b"\1" * (len(found.ids) - 1) if self.count_all else found.counted[1:]
        return Document(found.ids, b"\0" + rest, *found[2:4], record.take_id())

    def is_unfinished(self, record: Record, layout: Conversation | Text | Ids) -> bool:
        finished = record.take_truth("finished")
        if finished is not None:
            record.take("recipe")  # It is for `generate` alone.
        # Before `generate` wrote "finished", its lines had these two fields and no others.
        if isinstance(layout, Ids) and record.fields.keys() == {"prompt", "completion"}:
            return any(layout.counted) and layout.ids[-1] not in self.stop_ids
        return finished is False

    def plain(self, prompt: str, completion: str | None) -> Document:
        """The text may have a template already, so it gets only the BOS and the end it lacks."""
        if not prompt and not completion:
            return document([], b"", [])
        prefix, text = self.tokenizer.prefix, prompt + (completion or "")
        tokens = self.tokenizer.encode(text)
        ids = tokens.ids.tolist()
        if ids[: len(prefix)] == prefix:
            prefix = []
        if completion is None:
            return document(prefix + ids, bytes(len(prefix + ids)), prefix + ids)
        last = tokens.starts.searchsorted(len(text.rstrip())) - 1
        eos = self.tokenizer.hf.eos_token_id
        if eos is not None and not (ids and ids[last] in self.stop_ids):
            ids = [*ids, eos]
        first = int(tokens.ends.searchsorted(len(prompt), "right"))
        counted = bytes(len(prefix) + first) + b"\1" * (len(ids) - first)
        asked = prefix + self.tokenizer.encode(prompt).ids.tolist() if prompt else []
        return document(prefix + ids, counted, asked)

    def conversation(self, chat: Conversation) -> Document:
        if not self.tokenizer.templates:
            raise BadRecord(
                "this is a conversation, but the model has no chat template; "
                "--chat-template FILE gives one"
            )
        parts = [*itertools.chain(*chat.messages), chat.tools, chat.options]
        if self.tokenizer.special.search(" ".join(map(str, filter(None, parts)))):
            chat = map_strings(self.tokenizer.escape, chat, keys=True)
        messages = chat.messages
        answers = [i for i, message in enumerate(messages) if message.role == "assistant"]
        counting = [i for i in answers if messages[i].counts]
        is_question = messages[-1].role != "assistant"
        rendering = self.template.render(chat, prompt=is_question and not counting)
        turns = self.turns(bool(chat.tools), json.dumps(chat.options, default=str))
        text, spans = turns.spans(messages, rendering)

        tokens = self.tokenizer.encode(text)
        ids = tokens.ids.tolist()
        counted = bytearray(len(ids))
        for start, end in spans:
            low = int(tokens.ends.searchsorted(start, "right"))
            high = int(tokens.starts.searchsorted(end))
            # The generation prompt's last token may take in the white space that follows it.
            if low < high and ids[low] in self.tokenizer.added:
                low += bool(text[tokens.starts[low] : start].strip())
            counted[low:high] = b"\1" * (high - low)

        asked = rendering.messages[: None if is_question else (counting or answers)[-1]]
        prompt = self.template.apply(asked, chat, prompt=True) if asked else ""
        return document(ids, bytes(counted), self.prompt_ids(prompt, text, tokens))

    def prompt_ids(self, prompt: str, text: str, tokens: Tokens) -> list[int]:
        """No token reaches across an added one, so what precedes that is not tokenized again."""
        shared = tokens.ends.searchsorted(shared_length(prompt, text), "right")
        for i in range(shared - 1, 0, -1):
            if tokens.ids[i] in self.tokenizer.added:
                rest = self.recent_ids(prompt[tokens.starts[i] :])
                if rest[0] == tokens.ids[i]:
                    return [*tokens.ids[:i].tolist(), *rest]
                break
        return list(self.recent_ids(prompt))

    def marked(self, document: Document) -> str:
        """Its text, with each run of counted tokens in ⟦ and ⟧."""
        decode = functools.partial(self.tokenizer.backend.decode, skip_special_tokens=False)
        parts, before, at = [], 0, 0
        for counts, run in itertools.groupby(document.counted):
            end = at + len(list(run))
            # A token's text may depend on what precedes it, as a leading space does.
            text = decode(document.ids[before:end].tolist())
            text = text[len(decode(document.ids[before:at].tolist())) :]
            parts.append(f"⟦{text}⟧" if counts else text)
            before, at = at, end
        return "".join(parts)
