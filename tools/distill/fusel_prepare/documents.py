"""From a record to its tokens, and which of them count."""

import bisect
import itertools
import json
from typing import Any, NamedTuple

from .chat import Message, clean, require_known_roles, turn_span
from .records import BadRecord
from .tokenizer import Tokenizer


class Document(NamedTuple):
    ids: list[int]
    counted: list[bool]


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.backend = tokenizer.hf, tokenizer.backend
        self.prompt: list[int] = []
        self.added = set(self.tokenizer.added_tokens_decoder)

    def __call__(self, record: Any) -> Document:
        self.prompt = []
        if isinstance(record, BadRecord):
            raise record
        if not isinstance(record, dict):
            raise BadRecord("a record must be an object; JSON Lines has one on each line")
        record = {key: value for key, value in record.items() if value is not None}
        prompt, completion = record.get("prompt"), record.get("completion")
        if "messages" in record:
            return self.conversation(clean(record["messages"], "messages"), 0, record)
        if isinstance(prompt, list) and all(isinstance(x, dict) for x in prompt):
            turns = clean(prompt, "prompt") + (
                clean(completion, "completion") if completion else []
            )
            return self.conversation(turns, len(prompt), record)
        if isinstance(prompt, list):
            return self.given_ids(prompt, [] if completion is None else completion)
        if isinstance(prompt, str) and isinstance(completion, str):
            return self.plain(prompt + completion, len(prompt))
        if isinstance(record.get("text"), str) and completion is None:
            return self.plain(record["text"], 0)
        if isinstance(prompt, str) and completion is None:
            return self.plain(prompt, None)
        found = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in record.items())
        raise BadRecord(
            'a record needs "messages", or a "prompt" and a "completion" of one kind, or a "text"; '
            f"this one has {found[:200] or 'nothing'}"
        )

    def tokenize(self, text: str, special: bool) -> tuple[list[int], list[tuple[int, int]]]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRecord("its text has half of a surrogate pair") from None
        found = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        return found["input_ids"], found["offset_mapping"]

    def given_ids(self, prompt: list[Any], completion: Any) -> Document:
        if not isinstance(completion, list):
            raise BadRecord("the prompt is a list of ids, so the completion must be one too")
        for id in prompt + completion:
            # The tokenizer is no bound, as a model may draw an id from its embedding's padding.
            if type(id) is not int or not 0 <= id < 1 << 24:
                raise BadRecord(f"{id!r:.50} is no token id")
        self.prompt = prompt
        return Document(prompt + completion, [False] * len(prompt) + [True] * len(completion))

    def plain(self, text: str, start: int | None) -> Document:
        """The tokens that reach past `start` count. With None, the text is a prompt to continue."""
        if not text:
            return Document([], [])
        ids, places = self.tokenize(text, special=True)
        eos = self.tokenizer.eos_token_id
        if start is None:
            ids = ids[:-1] if ids[-1:] == [eos] and places[-1] == (0, 0) else ids
            self.prompt = ids
            return Document(ids, [False] * len(ids))
        if eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        first = next((i for i, (_, end) in enumerate(places) if end > start), len(ids) - 1)
        self.prompt = self.tokenize(text[:start], True)[0] if start else []
        return Document(ids, [i >= first for i in range(len(ids))])

    def conversation(self, messages: list[Message], first: int, record: dict[str, Any]) -> Document:
        """The assistant's messages count, from number `first` on."""
        if not self.tokenizer.chat_template:
            raise BadRecord("this is a conversation, but the model has no chat template")

        def render(some: list[Message], add_generation_prompt: bool) -> str:
            try:
                tools = record.get("tools")
                options = record.get("chat_template_kwargs", {}) | {
                    "tools": json.loads(tools) if isinstance(tools, str) else tools,
                    "add_generation_prompt": add_generation_prompt,
                }
                return str(self.tokenizer.apply_chat_template(some, tokenize=False, **options))
            except Exception as error:  # A template is a program, and may raise anything.
                raise BadRecord(f"the chat template refuses it: {error}") from None

        turns = [i for i, m in enumerate(messages) if i >= first and m["role"] == "assistant"]
        text = render(messages, not turns)
        require_known_roles(messages, text)
        ids, places = self.tokenize(text, special=False)
        asked = turns[-1] if turns and messages[-1]["role"] == "assistant" else None
        self.prompt = self.tokenize(render(messages[:asked], True), False)[0]
        ends = [end for _, end in places]
        counted = [False] * len(ids)
        for turn in turns:
            start, end = turn_span(render, messages, turn, text)
            low, high = bisect.bisect_right(ends, start), bisect.bisect_right(ends, end)
            # The generation prompt's last token may take in the white space that follows it.
            if low < len(ids) and ids[low] in self.added and text[places[low][0] : start].strip():
                low += 1
                high = max(low, high)
            # The turn ends with the next added token, if only white space comes before that.
            closer = next((i for i in range(high, len(ids)) if ids[i] in self.added), None)
            if closer is not None and not text[end : places[closer][0]].strip():
                high = closer + 1
            elif high < len(ids) and places[high][0] < end:
                high += 1
            counted[low:high] = [True] * (high - low)
        return Document(ids, counted)

    def marked(self, document: Document) -> str:
        """Its text, with each run of counted tokens in ⟦ and ⟧."""
        runs = itertools.groupby(zip(*document, strict=True), key=lambda token: token[1])
        parts, done = [], ""
        ids: list[int] = []
        for counts, run in runs:
            # A token's text may depend on what precedes it, as a leading space does.
            ids += [id for id, _ in run]
            text = self.backend.decode(ids, skip_special_tokens=False)
            parts.append(f"⟦{text[len(done) :]}⟧" if counts else text[len(done) :])
            done = text
        return "".join(parts)
