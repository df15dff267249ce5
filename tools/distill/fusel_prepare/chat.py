"""Where the assistant's turns are in a conversation, whatever its chat template."""

import json
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from .records import BadRecord

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]
PROBE = "fusel-7f3a9c-probe"


def clean(messages: Any, field: str) -> list[Message]:
    """OpenAI's format may have a content in parts, and a call's arguments as JSON in a string."""
    if not isinstance(messages, list) or not messages:
        raise BadRecord(f'"{field}" must be a list of at least one message')
    cleaned = []
    for number, given in enumerate(messages, 1):
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            raise BadRecord(f'message {number} has no "role"')
        message = {key: value for key, value in given.items() if value is not None}
        content = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, texts)) if all(isinstance(x, str) for x in texts) else None
        if not isinstance(content, str):
            raise BadRecord(f'message {number} has no "content" of text')
        with suppress(TypeError, KeyError, ValueError):  # Other forms are the template's to judge.
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        cleaned.append(message | {"content": content})
    return cleaned


def require_known_roles(messages: list[Message], text: str) -> None:
    """A model may have roles of its own, but a misspelt one would silently lose its messages."""
    answered = any(message["role"] == "assistant" for message in messages)
    for number, message in enumerate(messages, 1):
        usual = message["role"] in ("system", "developer", "user", "assistant", "tool")
        if not usual and not (answered and message["content"].strip() in text):
            raise BadRecord(
                f"message {number} has the role {message['role']!r:.50}; "
                'the usual ones are "system", "user", "assistant" and "tool"'
            )


def turn_span(render: Render, messages: list[Message], number: int, text: str) -> tuple[int, int]:
    """Where an assistant's message starts in `text`, and where its end-of-turn token should be.

    The renderings of a conversation's beginnings need not be prefixes of the whole: Qwen3 drops the
    reasoning of earlier turns, and Phi-3 adds a token at the very end. So the message is found as
    what changes when it is replaced.
    """
    probed = [*messages[:number], {"role": "assistant", "content": PROBE}, *messages[number + 1 :]]
    before, found, after = render(probed, False).partition(PROBE)
    if not found:
        raise BadRecord(f"the chat template leaves out message {number + 1}, the assistant's")
    start = len(commonprefix([before, text]))
    end = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
    # What the template puts between the generation prompt and the content is the model's to write.
    if number > 0 and text.startswith(prompt := render(messages[:number], True)):
        start = len(prompt)
    return start, end
