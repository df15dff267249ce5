"""From a conversation as people spell it to messages as chat templates take them."""

import json
from typing import Any, NamedTuple

from .records import column_name
from .report import BadRecord

ROLES = {
    spelling: role
    for role, others in {
        "system": "",
        "developer": "",
        "user": "human prompter",
        "assistant": "gpt chatgpt model bot ai bard bing function_call tool_call",
        "tool": "function observation ipython environment function_response tool_response",
    }.items()
    for spelling in (role, *others.split())
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
WEIGHT_KEYS = ("weight", "train", "loss", "loss_mask")
WEIGHTS = dict.fromkeys(["none", "1", "1.0", "true"], True)
WEIGHTS |= dict.fromkeys(["0", "0.0", "false"], False)


class Call(NamedTuple):
    name: str
    arguments: Any
    as_given: str | None
    """The arguments, if they came as JSON in a string."""
    others: dict[str, Any]


class Message(NamedTuple):
    role: str
    content: Any = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    others: dict[str, Any] = {}
    counts: bool = False


def from_json(value: Any, what: str) -> Any:
    """Tables, and OpenAI's format, keep structure as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRecord(f"{what} must be JSON, if given as a string") from None


def take(fields: dict[str, Any], *keys: str) -> Any:
    """Removes these spellings of a field, and gives the first that holds something."""
    values = [fields.pop(key) for key in keys if key in fields]
    return next((value for value in values if value), values[0] if values else None)


def read_call(given: Any) -> Call:
    others = dict(given) if isinstance(given, dict) else {}
    function = others.pop("function", None) or others
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord('a tool call has no "name"')
    function = others if function is others else dict(function)
    name, arguments = function.pop("name"), take(function, "arguments", "parameters", "args")
    as_given = arguments if isinstance(arguments, str) else None
    parsed = from_json(arguments or {}, "a tool call's arguments")
    return Call(name, parsed, as_given, {"type": "function"} | others)


def read_content(content: Any, role: str) -> Any:
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if type(content) in (int, float):
        return str(content)
    if content is None or isinstance(content, str) or role == "tool":
        return content
    raise BadRecord('a message\'s "content" is not text')


def read_message(given: Any) -> Message:
    if type(given) is dict and len(given) == 2 and type(given.get("content")) is str:
        # Nearly all messages are of this kind, and the rest takes five times as long.
        role = ROLES.get(str(given.get("role")))
        if role and not given["role"].endswith("_call"):
            return Message(role, given["content"], counts=role == "assistant")
    items = given.items() if isinstance(given, dict) else ()
    fields = {column_name(key): value for key, value in items if value is not None}
    spelling = take(fields, "role", "from")
    if not isinstance(spelling, str):
        raise BadRecord('a message has no "role"')
    role = ROLES.get(column_name(spelling))
    if not role:
        raise BadRecord(f'the role {spelling!r:.50} is not "system", "user", "assistant" or "tool"')
    content = read_content(take(fields, "content", "value", "text"), role)
    weight = take(fields, *WEIGHT_KEYS)
    if role != "assistant":
        if content is None:
            raise BadRecord('a message has no "content"')
        return Message(role, content, others=fields)

    calls = take(fields, "tool_calls", "function_call")
    if column_name(spelling).endswith("_call"):  # ShareGPT gives a call a message of its own.
        calls, content = content, None
    calls = from_json(calls or [], "a tool call")
    calls = tuple(map(read_call, calls if isinstance(calls, list) else [calls]))
    reasoning = take(fields, *REASONING_KEYS)
    if not isinstance(reasoning, str | None):
        raise BadRecord("a message's reasoning is not text")
    if content is None and not calls and not reasoning:
        raise BadRecord('a message has no "content"')
    counts = WEIGHTS.get(str(weight).lower())
    if counts is None:
        raise BadRecord(f"a turn's weight must be 0 or 1, and not {weight!r:.50}")
    return Message(role, content, reasoning, calls, fields, counts)


def read_messages(given: Any, column: str) -> list[Message]:
    given = from_json(given, f'"{column}"')
    if not isinstance(given, list) or not given:
        raise BadRecord(f'"{column}" must be a list of at least one message')
    messages = []
    for number, message in enumerate(given, 1):
        try:
            messages.append(read_message(message))
        except BadRecord as error:
            raise BadRecord(error.cause, f"message {number}") from None
    return messages
