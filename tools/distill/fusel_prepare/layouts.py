"""What a record's columns mean: a conversation, a plain text, or ids."""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

from .messages import Message, from_json, read_messages
from .records import column_name
from .report import BadRecord, LeftOut

# Each part of a record is read from the first of its columns that holds something.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "problem", "query", "input"),
    "context": ("input", "context"),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "options": ("chat_template_kwargs",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "mask": ("completion_mask", "assistant_masks", "loss_mask"),
    "attention_mask": ("attention_mask",),
    "text": ("text",),
    "id": ("id",),
    "label": ("label",),
    "weight": ("weight",),
    "finished": ("finished",),
    "recipe": ("recipe",),
}
# These choose the layout, so a flag that names one turns the others off.
MAIN_PARTS = ("messages", "prompt", "input_ids", "text")
MESSAGES_IN_A_STRING = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = {}


class Text(NamedTuple):
    """The completion counts. Without one, the prompt is there to be continued."""

    prompt: str
    completion: str | None


class Ids(NamedTuple):
    ids: list[int]
    counted: list[bool]
    prompt_length: int


def columns_with(named: dict[str, str]) -> dict[str, tuple[str, ...]]:
    columns: dict[str, tuple[str, ...]] = dict(COLUMNS)
    if named.keys() & MAIN_PARTS:
        columns |= dict.fromkeys(MAIN_PARTS, ())
    return columns | {part: (column_name(name),) for part, name in named.items()}


class Record:
    """`unused` has the columns that hold something and have not been taken."""

    def __init__(self, fields: dict[str, Any], columns: dict[str, tuple[str, ...]]) -> None:
        self.fields = {column_name(key): value for key, value in fields.items()}
        self.columns = columns
        # pandas writes a missing value as NaN, which differs from itself.
        self.unused = {k for k, x in self.fields.items() if x not in (None, "", []) and x == x}

    def column(self, part: str) -> str | None:
        for name in self.columns[part]:
            if name in self.unused:
                return name
        return None

    def has_column(self, part: str) -> bool:
        return any(name in self.fields for name in self.columns[part])

    def peek(self, part: str) -> Any:
        name = self.column(part)
        return None if name is None else self.fields[name]

    def take(self, part: str) -> Any:
        name = self.column(part)
        if name is None:
            return None
        self.unused.remove(name)
        return self.fields[name]

    def take_text(self, part: str) -> str | None:
        name, value = self.column(part), self.take(part)
        if value is not None and type(value) not in (str, int, float):
            raise BadRecord(f'"{name}" must be text, and not a {type(value).__name__}')
        return None if value is None else str(value)

    def take_truth(self, part: str) -> bool | None:
        """A label of 0 or 1 is as likely to be a class, so only true and false are taken."""
        truth = {"true": True, "false": False}.get(str(self.peek(part)).lower())
        if truth is not None:
            self.take(part)
        return truth

    def take_id(self) -> bytes:
        id = self.peek("id")
        if id is None or isinstance(id, bool | list | dict) or id in (math.inf, -math.inf):
            return b""
        self.take("id")
        id = int(id) if isinstance(id, float) and id.is_integer() else id
        return json.dumps(id, ensure_ascii=False, default=str).encode()

    def take_messages(self, part: str, role: str) -> list[Message]:
        name, value = self.column(part), self.peek(part)
        if value is None:
            return []
        if part == "messages" or holds_messages(value):
            value = self.take(part)
            return read_messages([value] if isinstance(value, dict) else value, str(name))
        return [Message(role, self.take_text(part), counts=role == "assistant")]


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(MESSAGES_IN_A_STRING.match(value))
    return isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict))


def whole_numbers(given: Any, column: str) -> list[int]:
    """A table may have turned 12 into 12.0 or "12"."""
    values = from_json(given, f'"{column}"')
    if isinstance(values, list):
        if set(map(type, values)) <= {int}:
            return values
        with suppress(TypeError, ValueError, OverflowError):
            if all(float(value).is_integer() for value in values):
                return [int(float(value)) for value in values]
    raise BadRecord(f'"{column}" must be a list of whole numbers')


def require_ids(given: Any, column: str) -> list[int]:
    ids = whole_numbers(given, column)
    # The tokenizer is no bound, as a model may draw an id from its embedding's padding.
    for id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= id < 1 << 24:
            raise BadRecord(f'"{column}" holds what is no token id', f"{id!r:.50}")
    return ids


def labelled_ids(record: Record) -> Ids:
    ids = require_ids(record.take("input_ids"), "input_ids")

    def beside(part: str, default: list[int]) -> list[int]:
        name = record.column(part)
        values = whole_numbers(record.take(part), name) if name else default
        if len(values) != len(ids):
            raise BadRecord(f'"{name}" must be as long as "input_ids"')
        return values

    labels, ones = beside("labels", ids), [1] * len(ids)
    if any(label not in (id, -100) for id, label in zip(ids, labels, strict=True)):
        raise BadRecord('each of "labels" must be its own input id or -100, and not the next id')
    rows = zip(ids, labels, beside("mask", ones), beside("attention_mask", ones), strict=True)
    kept = [(id, label != -100 and bool(mask)) for id, label, mask, seen in rows if seen]
    counted = [counts for _, counts in kept]
    # The prompt is all before the last run of counted tokens, unless that is only the BOS.
    starts = [i for i in range(1, len(kept)) if counted[i] and not counted[i - 1]]
    length = (starts[-1] if starts else 0) if any(counted) else len(kept)
    return Ids([id for id, _ in kept], counted, length if length > 1 else 0)


def conversation(record: Record) -> Conversation:
    messages = record.take_messages("messages", "user")
    if not messages:
        messages = [x._replace(counts=False) for x in record.take_messages("prompt", "user")]
        if messages[-1].role == "user" and (context := record.take_text("context")):
            messages[-1] = messages[-1]._replace(content=f"{messages[-1].content}\n\n{context}")
        history = from_json(record.take("history") or [], '"history"')
        if history and not holds_messages(history):
            pairs = history if isinstance(history, list) else [history]
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise BadRecord('"history" must be a list of messages, or of [question, answer]')
            roles = ("user", "assistant")
            history = [{"role": roles[i], "content": pair[i]} for pair in history for i in (0, 1)]
        messages = (read_messages(history, "history") if history else []) + messages
    if not messages[-1].counts:
        messages += record.take_messages("completion", "assistant")
    if system := record.take_text("system"):
        own = messages.pop(0).content if messages[0].role == "system" else ""
        both = "\n\n".join(filter(None, dict.fromkeys([system, own])))
        messages.insert(0, Message("system", both))

    tools = from_json(record.take("tools"), '"tools"')
    options = from_json(record.take("options") or {}, '"chat_template_kwargs"')
    if not isinstance(tools, list | None) or not isinstance(options, dict):
        raise BadRecord('"tools" must be a list, and "chat_template_kwargs" an object')
    return Conversation(messages, [from_json(x, '"tools"') for x in tools or []] or None, options)


def read_layout(record: Record) -> Conversation | Text | Ids:
    if record.take_truth("label") is False or record.peek("weight") in (0, "0", "0.0"):
        raise LeftOut('records with "label": false or "weight": 0 were left out')
    prompt, completion = record.peek("prompt"), record.peek("completion")
    if record.column("messages") or holds_messages(prompt):
        return conversation(record)
    if isinstance(prompt, list):
        prompt = require_ids(record.take("prompt"), "prompt")
        completion = require_ids(record.take("completion") or [], "completion")
        counted = [False] * len(prompt) + [True] * len(completion)
        return Ids(prompt + completion, counted, len(prompt))

    has_answers = record.has_column("completion")
    if record.column("input_ids") and (prompt is None or not has_answers):
        return labelled_ids(record)
    if record.column("text") and (prompt is None or not has_answers):
        return Text("", record.take_text("text"))
    # As in TRL, these two are joined as they are. All other questions go into the chat template.
    answer = record.column("completion") or "completion"
    if record.fields.get("prompt") is not None and record.column("prompt") in ("prompt", None):
        is_raw = answer == "completion" and (answer in record.fields or not has_answers)
        is_chat = record.column("system") or record.column("tools") or holds_messages(completion)
        if is_raw and not is_chat:
            return Text(record.take_text("prompt") or "", record.take_text("completion"))
    if prompt is not None:
        return conversation(record)
    if record.fields.get("messages") == []:
        raise BadRecord('"messages" must be a list of at least one message')
    if completion is not None and record.has_column("prompt"):
        raise BadRecord("it has an answer, but its question is empty")
    if any(map(record.has_column, MAIN_PARTS)) or not record.fields:
        return Text("", None)
    wanted = [f'"{record.columns[part][0]}"' for part in MAIN_PARTS if record.columns[part]]
    raise BadRecord(
        f"it has {', '.join(map(repr, record.fields)):.200}, but no column such as "
        f"{' or '.join(wanted)}; name yours with --prompt-column and its like"
    )
