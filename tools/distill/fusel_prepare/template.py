"""Renders a conversation, and finds where each of its messages went.

A chat template is a program, and may move, rewrite or drop what it is given. So a conversation is
rendered a second time, with a numbered mark on either side of every piece of its text. The marks
that come out show where each piece is, and one that is missing shows what was lost.
"""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from .layouts import Conversation
from .messages import REASONING_KEYS, Message
from .report import BadRecord
from .sources import first_line

# Letters and digits pass through JSON and repr() unchanged.
MARK = f"m{secrets.token_hex(6)}"
MARKS = re.compile(rf"{MARK}(\d+)m")
# Templates look for these in a text, and trim the space around them, so marks keep clear of both.
TAGS = re.compile(r"(<[^<>\s]{1,60}>|/(?:no_?)?think)")
WAY_OUT = "--chat-template FILE gives another template"


class Form(NamedTuple):
    """Templates differ in what they take. The first form that loses nothing is used."""

    in_parts: bool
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


@functools.cache
def compile_template(source: str) -> Any:
    """As `transformers` does, but faster: its sandbox is asked once for each type and attribute."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment.overlay()
    checked_getattr, dict_attributes = environment.getattr, frozenset(dir(dict))
    safe: set[tuple[type, str]] = set()

    def get_attribute(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in dict_attributes:
            return value[name] if name in value else environment.undefined(obj=value, name=name)
        if (kind, name) in safe and (found := getattr(value, name, safe)) is not safe:
            return found
        found = checked_getattr(value, name)
        # The sandbox wraps or replaces what is not safe.
        if not callable(found) and found is getattr(value, name, safe):
            safe.add((kind, name))
        return found

    environment.getattr = get_attribute
    template = environment.from_string(source)
    template.globals = dict(template.globals)
    return template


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
        formed["content"] = [{"type": "text", "text": content}] if form.in_parts else content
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


class Marker:
    """`pieces[n]` has the message and the kind of the text between the marks 2n and 2n + 1."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, str]] = []

    def piece(self, text: str, number: int, kind: str) -> str:
        mark, core = 2 * len(self.pieces), text.strip()
        self.pieces.append((number, kind))
        return text.replace(core, f"{MARK}{mark}m{core}{MARK}{mark + 1}m", 1)

    def value(self, value: Any, number: int, kind: str) -> Any:
        if not isinstance(value, str):
            return map_strings(lambda text: self.value(text, number, kind), value)
        parts = TAGS.split(value) if "<" in value or "/" in value else [value]
        # What precedes the last </think> of an answer is its reasoning.
        thought = "</think>" in parts and len(parts) - parts[::-1].index("</think>") - 1
        for i in range(0, len(parts), 2):
            if parts[i].strip():
                is_reasoning = kind == "answer" and i < thought
                parts[i] = self.piece(parts[i], number, "reasoning" if is_reasoning else kind)
        return "".join(parts)

    def message(self, number: int, message: Message) -> Message:
        role, content, reasoning, calls, others, counts = message
        before = len(self.pieces)
        reasoning = reasoning and self.value(reasoning, number, "reasoning")
        kind = "answer" if role == "assistant" else f"{role} message"
        content = self.value(content, number, kind)
        calls = calls and tuple(
            call._replace(
                name=self.piece(call.name, number, "tool call"),
                arguments=self.value(call.arguments, number, "tool call's arguments"),
            )
            for call in calls
        )
        if len(self.pieces) == before and isinstance(content, str) and role != "system":
            content = self.piece(content, number, kind)
        return Message(role, content, reasoning, calls, others, counts)


def places_of_marks(marked: str, text: str) -> tuple[dict[int, int], bool]:
    """Where each mark first stands, and whether without the marks the rendering is `text`."""
    parts = MARKS.split(marked)
    between, marks = parts[::2], list(map(int, parts[1::2]))
    places = list(itertools.accumulate(map(len, between[:-1])))
    bare = "".join(between)
    is_same = bare == text
    if not is_same and "".join(bare.split()) == "".join(text.split()):
        # A template may set white space around a piece only if that is not empty.
        solid = [-1, *(found.start() for found in re.finditer(r"\S", text)), len(text)]
        counts = itertools.accumulate(len("".join(part.split())) for part in between[:-1])
        pairs = zip(counts, marks, strict=True)
        places, is_same = [solid[n] + 1 if mark % 2 else solid[n + 1] for n, mark in pairs], True
    return dict(zip(reversed(marks), reversed(places), strict=True)), is_same


def is_plain(message: Message) -> bool:
    """Whether it is only a text, whose first and last marks would stand at its very ends."""
    _, text, reasoning, calls, others, _ = message
    if reasoning is not None or calls or others or not isinstance(text, str) or not text:
        return False
    return text == text.strip().lstrip("</") and not text.endswith((">", "think"))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.frame = functools.lru_cache(256)(self.find_frame)
        # Templates may write the date, which must not change between two renderings.
        self.variables = tokenizer.special_tokens_map | {
            "documents": None,
            "strftime_now": datetime.now().strftime,
        }

    @functools.cached_property
    def wants_parts(self) -> bool:
        """The templates of some vision models take a content only as a list of parts."""

        def takes(in_parts: bool) -> bool:
            messages = [in_form(Message("user", MARK), Form(in_parts, False, False))]
            with suppress(Refusal):
                return MARK in self.apply(messages, Conversation([]), prompt=True)
            return False

        return not takes(in_parts=False) and takes(in_parts=True)

    def apply(self, messages: list[dict[str, Any]], chat: Conversation, prompt: bool) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        variables = {**self.variables, "tools": chat.tools, **chat.options}
        try:
            template = compile_template(self.tokenizer.get_chat_template(tools=chat.tools))
            return str(template.render(variables, messages=messages, add_generation_prompt=prompt))
        except RecursionError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal(f"the chat template refuses it: {first_line(error):.300}") from None

    def render(self, chat: Conversation, prompt: bool) -> Rendering:
        """Most conversations come out as their texts in a known frame, and then need no marks."""
        if not chat.tools and not chat.options and all(map(is_plain, chat.messages)):
            frame = self.frame(tuple(message.role for message in chat.messages), prompt)
            if frame:
                messages = [{"role": x.role, "content": x.content} for x in chat.messages]
                parts, runs, end = [frame[0]], [], len(frame[0])
                for number, (message, gap) in enumerate(zip(chat.messages, frame[1:], strict=True)):
                    runs.append(Run(number, end, end + len(message.content)))
                    parts += message.content, gap
                    end += len(message.content) + len(gap)
                text = "".join(parts)
                with suppress(Refusal):
                    if text == self.apply(messages, chat, prompt):
                        return Rendering(text, runs, messages)
        return self.render_with_marks(chat, prompt)

    def find_frame(self, roles: tuple[str, ...], prompt: bool) -> list[str] | None:
        """What the template writes before, between and after plain messages of these roles."""
        with suppress(BadRecord):
            chat = Conversation([Message(role, "x") for role in roles])
            text, runs, _ = self.render_with_marks(chat, prompt)
            if [run.message for run in runs] == list(range(len(roles))):
                edges = [0, *(edge for run in runs for edge in run[1:]), len(text)]
                return [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        return None

    def render_with_marks(self, chat: Conversation, prompt: bool) -> Rendering:
        has_calls = any(message.calls for message in chat.messages)
        has_empty = any(x.role == "assistant" and not x.content for x in chat.messages)
        choices = ([False, True] if varies else [False] for varies in (has_calls, has_empty))
        errors = []
        for choice in itertools.product(*choices):
            try:
                return self.render_in_form(chat, prompt, Form(self.wants_parts, *choice))
            except BadRecord as error:
                errors.append(error)
        # What a template drops says more than its failing on a form that it does not take.
        raise min(errors, key=lambda error: isinstance(error, Refusal))

    def render_in_form(self, chat: Conversation, prompt: bool, form: Form) -> Rendering:
        given = chat.messages
        if form.arguments_as_text:
            given = [with_arguments_as_text(message) for message in given]
        messages = [in_form(message, form) for message in given]
        text = self.apply(messages, chat, prompt)
        marker = Marker()
        marked = [in_form(marker.message(*each), form) for each in enumerate(given)]
        marked_text = self.apply(marked, chat, prompt)
        places, is_same = places_of_marks(marked_text, text)

        pieces = []
        for n, (number, kind) in enumerate(marker.pieces):
            if 2 * n in places and 2 * n + 1 in places:
                pieces.append((places[2 * n], places[2 * n + 1], number))
            elif kind != "reasoning" or given[number].counts:
                cause = f"the chat template leaves out the {kind}; {WAY_OUT}"
                raise BadRecord(cause, f"message {number + 1}")
        if not is_same:
            raise BadRecord(f"the chat template rewrites its messages beyond finding; {WAY_OUT}")
        runs: list[Run] = []
        for start, end, number in sorted(pieces):
            if runs and runs[-1].message == number:
                start = runs.pop().start
            runs.append(Run(number, start, max(start, end)))
        for number, start, end in runs:
            # A template that expects JSON text would print a dictionary as Python does.
            for call in given[number].calls:
                python = call.as_given and isinstance(call.arguments, dict) and repr(call.arguments)
                if python and python != "{}" and python in text[start : end + len(python) + 80]:
                    raise Refusal("the chat template writes a tool call's arguments as Python")
        return Rendering(text, runs, messages)
