"""Where the assistant's turns start and end, as a few tiny conversations show of a template."""

import difflib
import functools
import itertools
import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from .layouts import Conversation
from .messages import Call, Message
from .report import BadRecord
from .template import Rendering, Template
from .tokenizer import Tokenizer

ATOMS = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
USER, ANSWER = Message("user", "q"), Message("assistant", "a", counts=True)
# Mistral's templates want an id of nine characters.
CALL = Call("f", {"x": "y"}, None, {"type": "function", "id": "call00001"})
RESULT = Message("tool", "r", others={"name": "f", "tool_call_id": "call00001"})
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": PARAMETERS}}


@functools.lru_cache(256)
def header_end(header: str, gap: str) -> int:
    """Where the longest stretch that the two share ends in `gap`.

    They need not be equal. A generation prompt may open a reasoning that the turn does not have.
    """
    atoms = ATOMS.findall(gap)
    matcher = difflib.SequenceMatcher(None, atoms, ATOMS.findall(header), autojunk=False)
    start, _, length = matcher.find_longest_match()
    return sum(map(len, atoms[: start + length]))


def after(rendering: Rendering, run: int) -> str:
    """What the template writes between that run and the next."""
    text, runs, _ = rendering
    return text[runs[run].end : runs[run + 1].start if run + 1 < len(runs) else None]


class Turns:
    """How a template frames the assistant's turns, under one set of options."""

    def __init__(
        self, template: Template, tokenizer: Tokenizer, has_tools: bool, options: dict[str, Any]
    ) -> None:
        self.tokenizer = tokenizer

        def probe(*conversations: list[Message], prompt: bool = False) -> Rendering | None:
            for messages in conversations:
                with suppress(BadRecord):
                    chat = Conversation(messages, [TOOL] if has_tools else None, options)
                    return template.render(chat, prompt)
            return None

        def calling(count: int) -> list[Message]:
            return [USER, Message("assistant", "", calls=(CALL,) * count, counts=True), RESULT]

        asked = probe([USER], [Message("system", "s"), USER], prompt=True)
        told = probe(calling(1), [USER, ANSWER, RESULT], prompt=True)
        self.headers = {
            role: after(found, len(found.runs) - 1)
            for role, found in (("user", asked), ("tool", told or asked))
            if found
        }
        talk = probe([USER, ANSWER, USER, ANSWER])
        called = probe(calling(2), calling(1))
        self.gaps = {"user": after(talk, 1), "": after(talk, 3)} if talk else {}
        self.gaps |= {"tool": after(called, 1)} if called else {}

        middle, last = (self.added_tokens(self.gaps.get(role, "")) for role in ("user", ""))
        # An answer may be closed before its turn is, and the last turn may end in its own way.
        opening = self.opening(self.gaps.get("", ""))
        shared = list(itertools.takewhile(lambda x: x not in opening, commonprefix([middle, last])))
        stops = [x for x in shared if x in tokenizer.eos_ids]
        self.answer_ends = stops[:1] or shared[-1:] or last[:1] + middle[:1]
        self.ends_by_next_message = bool(middle) and not last
        self.call_ends: list[int] = []
        if called:
            following = self.added_tokens(self.gaps["tool"])
            known = [x for x in following if x in self.answer_ends + tokenizer.eos_ids]
            self.call_ends = (known or [x for x in following if x not in self.within(called)])[:1]

        ends = list(dict.fromkeys(self.answer_ends + self.call_ends + tokenizer.eos_ids))
        tokens = filter(None, map(tokenizer.added.get, ends))
        self.end = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        # gpt-oss ends an earlier turn with the token that also ends its reasoning.
        reasoned = probe([USER, ANSWER._replace(reasoning="t")])
        self.stop_ids = [x for x in ends if not reasoned or x not in self.within(reasoned)]

    def added_tokens(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text).ids.tolist()
        return [id for id in ids if self.tokenizer.added.get(id, "").strip()]

    def opening(self, text: str) -> list[int]:
        """The tokens that a word follows, as a role does. Such a token ends nothing."""
        names = {id: re.escape(self.tokenizer.added[id]) for id in self.added_tokens(text)}
        return [id for id, name in names.items() if re.search(rf"{name}\w", text)]

    def within(self, rendering: Rendering) -> list[int]:
        """The tokens inside the turn that follows the first question."""
        return self.added_tokens(rendering.text[rendering.runs[1].start : rendering.runs[1].end])

    def spans(
        self, messages: list[Message], rendering: Rendering
    ) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the parts of it that count.

        Under GLM's template only the next message ends a turn. The last turn is given that token,
        without which a student would not learn to stop.
        """
        text, runs, _ = rendering
        roles = ["", *(messages[run.message].role for run in runs), ""]
        spans, done = [], 0
        for i, run in enumerate(runs):
            message = messages[run.message]
            if message.role != "assistant":
                done = run.end
                continue
            header = self.headers.get(roles[i]) or self.headers.get("user")
            if header is None:
                raise BadRecord("the chat template gives no generation prompt for one question")
            start = done + header_end(header, text[done : run.start])
            gap = after(rendering, i)
            if end := self.end.search(gap):
                done = run.end + end.end()
            elif i + 1 == len(runs) and message.counts and self.ends_by_next_message:
                own_ends = self.call_ends if message.calls and self.call_ends else self.answer_ends
                text += self.tokenizer.added[own_ends[0]]
                done = len(text)
            else:
                # With no token to end it, a turn stops where the next message's header starts.
                usual = self.gaps.get(roles[i + 2], gap)
                header_atoms = commonprefix([ATOMS.findall(x)[::-1] for x in (gap, usual)])
                done = run.end + len(gap) - sum(map(len, header_atoms))
            if message.counts:
                spans.append((start, done))
        return text, spans
