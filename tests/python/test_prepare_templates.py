"""fusel-prepare under every published chat template that TRL ships."""

import copy
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
import transformers as hf
from models import byte_level_tokenizer
from prepared import assistant, call, counted_text, documents, metadata, user
from tokenizers import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
CONTROL = r"<[|｜][^<>\s'{]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|</s>"
PLAIN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</arg_value>"]
# What the models' own generation configs stop at.
ENDS = (
    *("<eos>", "</s>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<|return|>", "<|call|>", "<|eot|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|user|>", "<|observation|>"),
    *("<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"),
    *("</assistant>", "<end_of_utterance>", "<|endoftext|>"),
)
ONLY_PARTS = ("idefics", "llava", "smolvlm")
OPEN_CALLS = ("deepseek_r1_distill", "deepseekv3_v3", "diffusion_gemma", "lfm2_2_5_vl_v2")

# What the assistant writes starts with "Own", and all else with "Given".
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Looks", "parameters": CITY}}
]
ASKED, FIRST = user("GivenQuestion?"), call("sky", {"city": "OwnParis"})
SECOND = call("sky", {"city": "OwnRome"}, "call00002")


def result(content, id="call00001"):
    return {"role": "tool", "name": "sky", "tool_call_id": id, "content": content}


CONVERSATIONS = {
    "plain": [ASKED, assistant("OwnFirst."), user("GivenMore?"), assistant("OwnSecond.")],
    "system": [{"role": "system", "content": "GivenRule."}, ASKED, assistant("OwnFirst.")],
    "question": [ASKED, assistant("OwnFirst."), user("GivenMore?")],
    "inline reasoning": [ASKED, assistant("<think>\nOwnThought\n</think>\n\nOwnFirst.")],
    "reasoning": [ASKED, assistant("OwnFirst.", reasoning_content="OwnThought")],
    "earlier reasoning": [
        *(ASKED, assistant("OwnFirst.", reasoning_content="OwnThought")),
        *(user("GivenMore?"), assistant("OwnSecond.")),
    ],
    "call": [ASKED, assistant(None, tool_calls=[FIRST])],
    "call and result": [
        *(ASKED, assistant(None, tool_calls=[FIRST])),
        *(result("GivenRain"), assistant("OwnFirst.")),
    ],
    "words and a call": [
        *(ASKED, assistant("OwnPlan.", tool_calls=[FIRST])),
        *(result("GivenRain"), assistant("OwnFirst.")),
    ],
    "two calls": [
        *(ASKED, assistant("", tool_calls=[FIRST, SECOND])),
        *(result("GivenRain"), result("GivenSun", "call00002"), assistant("OwnFirst.")),
    ],
}


def words(value, start="Own|Given"):
    return set(re.findall(rf"(?:{start})[A-Z][a-z]+", str(value)))


def spellings(messages, parts):
    """Each way in which a caller of apply_chat_template might have to spell the messages."""
    for as_text, empty in itertools.product([False, True], repeat=2):
        spelt = copy.deepcopy(messages)
        for message in spelt:
            if empty and not message["content"]:
                message["content"] = "" if message["content"] is None else None
            if parts and message["content"] is not None:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for each in message.get("tool_calls", []) if as_text else []:
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        yield spelt


def reference(tokenizer, messages, tools, parts):
    """The first spelling that the template renders whole, or None."""
    for spelt in spellings(messages, parts):
        try:
            text = tokenizer.apply_chat_template(spelt, tools=tools, tokenize=False)
        except Exception:
            continue
        if words(text) == words(messages):
            return spelt
    return None


@pytest.fixture(scope="module")
def backend():
    return byte_level_tokenizer().to_str()


def test_trl_ships_the_templates_that_matter():
    assert {"qwen3", "gptoss", "deepseekv3", "glm4moe", "gemma3", "llama3_1"} <= TEMPLATES.keys()


@pytest.mark.parametrize("name", TEMPLATES)
def test_published_template(name, backend, capsys):
    # Its end token is no template's, so that fusel-prepare must find how a turn ends.
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(backend), bos_token="<bos>", eos_token="<eos>"
    )
    tokenizer.add_tokens(sorted(set(re.findall(CONTROL, TEMPLATES[name]))), special_tokens=True)
    tokenizer.add_tokens(PLAIN_TAGS)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained("m")
    records = [
        {"id": kind, "messages": messages, "tools": TOOLS if "call" in kind else None}
        for kind, messages in CONVERSATIONS.items()
    ]
    found = {each.id: each for each in documents(*records, flags="--skip-bad")}
    said = capsys.readouterr().out
    assert "plain" in found
    stops = tokenizer.convert_ids_to_tokens(json.loads(metadata()["stop_ids"]))
    assert set(stops) <= set(ENDS)

    for line, (kind, given, tools) in enumerate(map(dict.values, records), 1):
        messages = reference(tokenizer, given, tools, name.startswith(ONLY_PARTS))
        if messages is None:
            assert kind not in found
            assert re.search(rf"line {line}\b.*the chat template (leaves out|refuses)", said)
            continue
        assert kind in found, said

        def ids_of(some, tools=tools, **options):
            return tokenizer.apply_chat_template(some, tools=tools, **options)["input_ids"]

        document, ids = found[kind], ids_of(messages)
        # Under GLM's templates only the next message ends a turn, so the last is given an end.
        lacks_end = name.startswith("glm") and "training" not in name and kind != "question"
        assert document.ids[: -1 if lacks_end else None] == ids, kind
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        asked = messages if kind == "question" else messages[: turns[-1]]
        assert document.prompt == ids_of(asked, add_generation_prompt=True), kind

        counted = counted_text(tokenizer, document)
        assert words(counted) == words(given, "Own"), kind
        # A turn counts through its end and no further, though a few templates leave a call open.
        assert len(counted) >= len(turns) or name.startswith("gemma4"), (kind, counted)
        for text in counted:
            is_open = "call" in kind and name.startswith(OPEN_CALLS)
            assert text.endswith(ENDS) or is_open, (kind, counted)
            assert not any(stop in text[:-1] for stop in stops), (kind, counted)
        assert counted[-1].endswith(tuple(stops)) or kind in ("question", "call"), (kind, counted)
        # A turn counts from just where its generation prompt ends.
        for turn in turns:
            prompt = ids_of(messages[:turn], add_generation_prompt=True)
            if ids[: len(prompt)] == prompt:
                edge = document.counted[len(prompt) - 1 : len(prompt) + 1]
                assert edge == [False, True], (kind, turn, counted)
