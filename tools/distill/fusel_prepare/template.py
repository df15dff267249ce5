"""Renders a conversation, and finds where each of its messages went.

A chat template is a program, and may move, rewrite or drop what it is given. So a conversation is
rendered a second time, with a numbered mark on either side of every piece of its text. The marks
that come out show where each piece is, and one that is missing shows what was lost.
"""

import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .layouts import Conversation
from .messages import REASONING_KEYS, Message
from .report import BadRecord
from .sources import first_line

# Letters and digits pass through JSON and repr() unchanged.
MARK = f"m{secrets.token_hex(6)}"
MARKS = re.compile(rf"{MARK}(\d+)([se])")
# Templates look for these in a text, and trim the space around them, so marks keep clear of both.
TAGS = re.compile(r"(<[^<>\s]{1,60}>|/(?:no_?)?think)")
WAY_OUT = "--chat-template FILE gives another template"


class Form(NamedTuple):
    """Templates differ in what they take. The first form that loses nothing is used."""

    content_in_parts: bool
    arguments_as_text: bool
    other_empty_content: bool


class Run(NamedTuple):
    """A stretch of the rendered text, from a message's first piece to its last."""

    message: int
    start: int
    end: int


class Rendering(NamedTuple):
    text: str
    runs: list[Run]
    messages: list[dict[str, Any]]


class Refusal(BadRecord):
    """The template has raised an error."""


def map_strings(change: Callable[[str], str], value: Any, keys: bool = False) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(k) if keys else k: map_strings(change, x, keys) for k, x in value.items()}
    if isinstance(value, list | tuple):
        items = [map_strings(change, x, keys) for x in value]
        return getattr(value, "_make", type(value))(items)
    return value


def in_form(message: Message, form: Form) -> dict[str, Any]:
    formed, content = {"role": message.role, **message.others}, message.content
    if form.other_empty_content and message.role == "assistant" and not content:
        content = "" if content is None else None
    if content is not None:
        parts = [{"type": "text", "text": content}]
        formed["content"] = parts if form.content_in_parts else content
    if message.reasoning is not None:
        formed |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        formed["tool_calls"] = [
            call.others | {"function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return formed


def with_arguments_as_text(message: Message) -> Message:
    calls = (
        call._replace(arguments=call.as_given or json.dumps(call.arguments, ensure_ascii=False))
        for call in message.calls
    )
    return message._replace(calls=tuple(calls))


def forms(messages: list[Message]) -> Iterator[Form]:
    has_calls = any(message.calls for message in messages)
    has_empty = any(message.role == "assistant" and not message.content for message in messages)
    choices = ([False, True] if varies else [False] for varies in (True, has_calls, has_empty))
    return itertools.starmap(Form, itertools.product(*choices))


class Marker:
    """`pieces[n]` has the message and the kind of the text between the two marks of number n."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, str]] = []

    def piece(self, text: str, number: int, kind: str) -> str:
        mark, core = f"{MARK}{len(self.pieces)}", text.strip()
        self.pieces.append((number, kind))
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}{mark}s{core}{mark}e{text[start + len(core) :]}"

    def text(self, text: str, number: int, kind: str) -> str:
        parts = TAGS.split(text)
        thought = text.rfind("</think>")
        at = 0
        for i, part in enumerate(parts):
            if i % 2 == 0 and part.strip():
                is_reasoning = kind == "answer" and at < thought
                parts[i] = self.piece(part, number, "reasoning" if is_reasoning else kind)
            at += len(part)
        return "".join(parts)

    def message(self, number: int, message: Message) -> Message:
        def marked(value: Any, kind: str) -> Any:
            return map_strings(lambda text: self.text(text, number, kind), value)

        role, content, reasoning, calls, others, counts = message
        before = len(self.pieces)
        reasoning = reasoning and marked(reasoning, "reasoning")
        kind = "answer" if role == "assistant" else f"{role} message"
        content = marked(content, kind)
        calls = tuple(
            call._replace(
                name=self.piece(call.name, number, "tool call"),
                arguments=marked(call.arguments, "tool call's arguments"),
            )
            for call in calls
        )
        if len(self.pieces) == before and isinstance(content, str) and role != "system":
            content = self.piece(content, number, kind)
        return Message(role, content, reasoning, calls, others, counts)


def places_of_marks(marked: str, text: str) -> dict[tuple[int, str], int] | None:
    """Where each mark first stands, counted in `text`. None if the marks changed the rendering."""
    parts = MARKS.split(marked)
    between = parts[::3]
    marks = [(int(number), side) for number, side in zip(parts[1::3], parts[2::3], strict=True)]
    if "".join(between) == text:
        places = list(itertools.accumulate(map(len, between)))
    elif "".join("".join(between).split()) == "".join(text.split()):
        # A template may set white space around a piece only if that is not empty.
        solid = [-1, *(found.start() for found in re.finditer(r"\S", text)), len(text)]
        counts = itertools.accumulate(len("".join(part.split())) for part in between)
        sides = (side for _, side in marks)
        places = [solid[n] + 1 if x == "e" else solid[n + 1] for n, x in zip(counts, sides)]  # noqa: B905
    else:
        return None
    return dict(reversed(list(zip(marks, places, strict=False))))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def apply(self, messages: list[dict[str, Any]], chat: Conversation, prompt: bool) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        options = {"tools": chat.tools} | chat.options | {"add_generation_prompt": prompt}
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except RecursionError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal(f"the chat template refuses it: {first_line(error):.300}") from None

    def render(self, chat: Conversation, prompt: bool) -> Rendering:
        errors = []
        for form in forms(chat.messages):
            try:
                return self.render_in_form(chat, prompt, form)
            except BadRecord as error:
                errors.append((form.content_in_parts, isinstance(error, Refusal), error))
        # What a template drops says more than its failing on a form that it does not take.
        raise min(errors, key=lambda failure: failure[:2])[2]

    def render_in_form(self, chat: Conversation, prompt: bool, form: Form) -> Rendering:
        given = chat.messages
        if form.arguments_as_text:
            given = [with_arguments_as_text(message) for message in given]
        messages = [in_form(message, form) for message in given]
        text = self.apply(messages, chat, prompt)
        marker = Marker()
        marked = [in_form(marker.message(*each), form) for each in enumerate(given)]
        marked_text = self.apply(marked, chat, prompt)
        if form.content_in_parts and "{'type': 'text'" in text:
            raise Refusal("the chat template takes no content in parts")
        # Templates may write the date, which may have changed between the two renderings.
        places = places_of_marks(marked_text, text)
        if places is None:
            text = self.apply(messages, chat, prompt)
            places = places_of_marks(marked_text, text)
        found = {int(n) for n, _ in MARKS.findall(marked_text)} if places is None else set()

        pieces = []
        for n, (number, kind) in enumerate(marker.pieces):
            if places and (n, "s") in places and (n, "e") in places:
                pieces.append((places[n, "s"], places[n, "e"], number))
            elif n not in found and (kind != "reasoning" or chat.messages[number].counts):
                cause = f"the chat template leaves out the {kind}; {WAY_OUT}"
                raise BadRecord(cause, f"message {number + 1}")
        if places is None:
            raise BadRecord(f"the chat template rewrites its messages beyond finding; {WAY_OUT}")
        runs = []
        for number, group in itertools.groupby(sorted(pieces), key=lambda piece: piece[2]):
            own = list(group)
            runs.append(Run(number, own[0][0], max(own[-1][:2])))
            for call in given[number].calls:
                is_parsed = call.as_given and call.arguments and not form.arguments_as_text
                if is_parsed and text.find(repr(call.arguments), own[0][0], own[-1][1] + 200) >= 0:
                    raise Refusal("the chat template writes a tool call's arguments as Python")
        return Rendering(text, runs, messages)
