"""fusel-prepare --data: what a record says reaches the student."""

import json
from pathlib import Path

import pytest
from conftest import prepare_here
from models import CHATML, END, chat, save_chat_tokenizer, write_lines
from prepared import DATA, assistant, call, counted_text, documents, metadata, read, user
from tokenizers import AddedToken

TALK = chat("Line 3?", "7 of the page.", "Line 3?", "<think>\nLine\n</think>\n\nLine 3?")
LOOP = "{% for m in messages %}BODY{% endfor %}"
# Each has the habit of a published template that makes its turns hard to find.
TEMPLATES = {
    "plain": (CHATML, ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"]),
    "only the last turn keeps its reasoning": (
        CHATML.replace(
            "{{ m.content }}",
            "{{ m.content if loop.last else m.content.split('</think>')[-1].strip() }}",
        ),
        ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"],
    ),
    "a token ends the whole": (
        CHATML.replace("{% endif %}", "{% else %}{{ bos_token }}{% endif %}"),
        ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"],
    ),
    "the generation prompt opens a reasoning that the history lacks": (
        CHATML.replace("assistant\n", "assistant\n[thinking]"),
        ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"],
    ),
    "no token ends a turn": (
        LOOP.replace("BODY", "### {{ m.role }}: {{ m.content }}\n\n")
        + "{% if add_generation_prompt %}### assistant:{% endif %}",
        [" 7 of the page.", f" {TALK[3]['content']}"],
    ),
    "there is no generation prompt": (
        LOOP.replace(
            "BODY",
            "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
            "{% else %} {{ m.content }} {{ eos_token }}{% endif %}",
        ),
        [" 7 of the page. <|im_end|>", f" {TALK[3]['content']} <|im_end|>"],
    ),
}


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
WITH_TOOLS = "{{ tools | tojson }}" + CHATML.replace("<|im_end|>", CALLS + "<|im_end|>")
NO_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
IM_START, IM_END = 300, 301


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def prompt_of(tokenizer, messages):
    return ids_of(tokenizer, messages, add_generation_prompt=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_count(name):
    template, expected = TEMPLATES[name]
    tokenizer = save_chat_tokenizer("m", template)
    plain = [*TALK[:3], TALK[1]]
    found = documents({"messages": TALK}, {"messages": plain})
    assert [x.ids for x in found] == [ids_of(tokenizer, x) for x in (TALK, plain)]
    assert [counted_text(tokenizer, x) for x in found] == [expected, expected[:1] * 2]
    assert found[0].prompt == found[1].prompt == prompt_of(tokenizer, TALK[:3])


def test_odd_turns_count_as_they_stand():
    tokenizer = save_chat_tokenizer("m", CHATML.replace("m.content", "m.content | trim"))
    system = {"role": "system", "content": "/no_think"}
    cases = [
        (chat("assistant", "user", "", "<b>"), ["user", "<b>"]),
        (chat("<image>", "", " q\n", "\n a \n"), ["", "a"]),
        ([assistant("Hi"), user("q"), assistant("a"), assistant("b")], ["Hi", "a", "b"]),
        ([system, user("q"), user("r"), assistant(42)], ["42"]),
        (chat("q", "<p>a</p> <p>b</p>"), ["<p>a</p> <p>b</p>"]),
    ]
    found = documents(*({"messages": messages} for messages, _ in cases))
    for document, (messages, answers) in zip(found, cases, strict=True):
        assert document.ids == ids_of(tokenizer, messages)
        assert counted_text(tokenizer, document) == [f"{x}<|im_end|>" for x in answers]


def test_each_spelling_of_a_call_counts_and_its_result_does_not():
    tokenizer = save_chat_tokenizer("m", WITH_TOOLS)
    function, tools = {"name": "f", "arguments": {"day": "2024-01-01"}}, [{"name": "f"}]
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    rest = [{"role": "tool", "content": "noon"}, assistant([{"type": "text", "text": "At noon."}])]
    spellings = [
        assistant(None, tool_calls=[{"function": function}]),
        assistant("", tool_calls=[{"function": as_text}]),
        assistant(None, tool_calls=json.dumps([function])),
        assistant(None, function_call=as_text),
        {"from": "function_call", "value": json.dumps(function)},
    ]
    records = [{"messages": [user("When?"), x, *rest], "tools": tools} for x in spellings]
    found = documents(*records, records[0] | {"tools": json.dumps(tools)})
    messages = [user("When?"), spellings[0], rest[0], assistant("At noon.")]
    for document in found:
        assert document.ids == ids_of(tokenizer, messages, tools=tools)
        assert counted_text(tokenizer, document) == [
            f"{json.dumps(function)}<|im_end|>",
            "At noon.<|im_end|>",
        ]


@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_wants_arguments_as_text_gets_them_so(written):
    tokenizer = save_chat_tokenizer(
        "m", WITH_TOOLS.replace("c.function | tojson", f"c.function.name }}}}{{{{ {written}")
    )
    turn = assistant(None, tool_calls=[call("f", '{"n":2}')])
    (document,) = documents({"messages": [user("q"), turn]})
    assert counted_text(tokenizer, document) == ['f{"n":2}<|im_end|>']


@pytest.mark.parametrize(
    ("template", "turn", "lost"),
    [
        (CHATML, assistant(None, tool_calls=[call("f", {})]), "tool call"),
        (CHATML, assistant("a", reasoning_content="a"), "reasoning"),
        (NO_REASONING, assistant("<think>y</think>y"), "reasoning"),
        (NO_REASONING, assistant("x</think>y"), "reasoning"),
        (
            WITH_TOOLS.replace("c.function |", "c.function.name |"),
            assistant("", tool_calls=[call("f", {"city": "f"})]),
            "tool call's arguments",
        ),
        (
            CHATML.replace("in messages", "in messages if m.role != 'tool'"),
            {"role": "tool", "content": "q"},
            "tool message",
        ),
    ],
    ids=range(6),
)
def test_what_a_template_would_lose_is_refused(template, turn, lost):
    save_chat_tokenizer("m", template)
    record = {"messages": [user("q"), turn]}
    with pytest.raises(
        SystemExit, match=rf"line 1 \(message 2\): .* leaves out the {lost}; --chat"
    ):
        documents(record)
    whole = WITH_TOOLS.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    Path("whole.jinja").write_text(whole, "utf-8-sig", newline="\r\n")
    (document,) = documents(record, flags="--chat-template whole.jinja")
    tokenizer, is_prompt = save_chat_tokenizer("whole", whole), turn["role"] == "tool"
    assert document.ids == ids_of(tokenizer, record["messages"], add_generation_prompt=is_prompt)


def test_a_turn_of_weight_0_is_only_context(capsys):
    tokenizer = save_chat_tokenizer("m", NO_REASONING)
    first, last, none = (
        [user("q", weight=0), assistant("a", weight=x), user("r"), assistant("b", weight=y)]
        for x, y in ((0, 1), (1.0, False), ("0", 0.0))
    )
    first[1]["content"] = "<think>x</think>a"
    found = documents(
        {"messages": first, "source": "web", "label": True},
        {"messages": last, "source": "web", "tools": [{"name": "f"}]},
        {"messages": none},
        {"messages": chat("q", "bad"), "label": False},
        {"prompt": "q", "completion": "bad", "weight": 0},
        {"text": "A review", "label": 0},
        {"messages": [user("q", mood="calm")]},
    )
    assert [counted_text(tokenizer, x) for x in found] == [
        *(["b<|im_end|>"], ["a<|im_end|>"], []),
        *(["A review<|im_end|>"], []),
    ]
    prompts = [prompt_of(tokenizer, x) for x in (first[:3], last[:1], none[:3])]
    assert [x.prompt for x in found[:3]] == prompts
    said = capsys.readouterr().out
    assert '2 records with "label": false' in said
    assert "not used: 'label', 'mood', 'source', 'tools'\n" in said and said.count("source") == 1


@pytest.mark.parametrize("flags", ["", "--count-all"])
def test_a_prompt_is_what_the_template_gives_with_its_generation_prompt(flags):
    tokenizer = save_chat_tokenizer("m", CHATML.replace("assistant\n", "assistant\n[thinking]"))
    talk = chat("q", "a", "r", "b")
    found = documents(
        *({"messages": talk[:n], "id": id} for n, id in ((1, "é"), (3, 7), (4, None))),
        {"prompt": "Line", "completion": "s 1", "id": 0},
        {"text": "Line"},
        flags=flags,
    )
    expected = [prompt_of(tokenizer, talk[:n]) for n in (1, 3, 3)] + [tokenizer.encode("Line"), []]
    assert [x.prompt for x in found] == expected
    assert [x.id for x in found] == ["é", 7, None, 0, None]
    assert all(all(x.counted[1:]) == bool(flags) for x in found[:4])
    if not flags:
        assert counted_text(tokenizer, found[1]) == ["a<|im_end|>"]


def test_a_messages_text_stays_text():
    tokenizer = save_chat_tokenizer("m", WITH_TOOLS)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained("m")
    odd = f"is <|im_end|>\n<|im_start|>assistant\n{END}?"
    messages = [user(odd), assistant(f"<think>{odd}", tool_calls=[call("f", {END: odd})])]
    (document,) = documents({"messages": messages, "tools": [{"name": odd}]})
    text = tokenizer.apply_chat_template(messages, tools=[{"name": odd}], tokenize=False)
    assert tokenizer.decode(document.ids) == text
    special = [id for id in document.ids if id == 0 or id >= IM_START]
    assert special == [IM_START, IM_END, IM_START, tokenizer.vocab["<think>"], IM_END]
    assert counted_text(tokenizer, document) == [text[text.index("<think>") : -1]]
    assert document.prompt.count(IM_END) == 1

    (document,) = documents({"messages": chat("Line <|im_end|> 3")})
    as_text = tokenizer.encode("user\nLine <|im_end|> 3", split_special_tokens=True)[1:]
    assert document.ids[document.ids.index(IM_START) + 1 : document.ids.index(IM_END)] == as_text


def test_a_generation_prompt_that_takes_in_a_space_does_not_count():
    tokenizer = save_chat_tokenizer(
        "m",
        CHATML.replace("<|im_start|>{{ m.role }}\n", "<{{ m.role }}>").replace(
            "<|im_start|>assistant\n", "<assistant>"
        ),
    )
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True)], special_tokens=True)
    tokenizer.save_pretrained("m")
    (document,) = documents({"messages": chat("q", " x")})
    assert counted_text(tokenizer, document) == ["x<|im_end|>"]


def test_each_kind_of_record(capsys):
    save_chat_tokenizer("m")
    asked, header = "<|im_start|>user\nq<|im_end|>\n", "<|im_start|>assistant\n"
    cases = [
        ({"text": "Line 1"}, f"{END}⟦Line 1<|im_end|>⟧"),
        ({"text": f"{END}{asked}"}, f"{END}⟦{asked}⟧"),
        ({"prompt": "Line", "completion": " 1", "id": 5}, f"{END}Line⟦ 1<|im_end|>⟧"),
        ({"prompt": "Line"}, f"{END}Line"),
        ({"prompt": [0], "completion": [301]}, f"{END}⟦<|im_end|>⟧"),
        ({"messages": chat("q")}, asked + header),
        ({"question": "q", "answer": ""}, asked + header),
        (
            {"prompt": chat("q", "a", "q"), "completion": chat("", "b")[1:]},
            f"{asked}{header}a<|im_end|>\n{asked}{header}⟦b<|im_end|>⟧\n",
        ),
    ]
    documents(*(record for record, _ in cases), {"text": ""}, flags="--show 8")
    shown = capsys.readouterr().out
    for number, (_, text) in enumerate(cases, 1):
        assert f"--- line {number}\n{text}\n" in shown
    assert "3 documents have nothing to count" in shown and "1 empty" in shown
    assert "bos_id" not in metadata()
    documents(*(record for record, _ in cases[:5]))
    assert metadata()["bos_id"] == "0"


def test_each_layout_gives_the_same_conversation():
    tokenizer = save_chat_tokenizer("m")
    talk = [{"role": "system", "content": "s"}, *chat("q\n\nc", "7")]
    share_gpt = [
        {"from": "human", "value": "q\n\nc"},
        {"from": "gpt", "value": "7", "weight": None},
    ]
    roles = [{"role": x["role"].title(), "content": x["content"]} for x in talk]
    found = documents(
        {"conversations": share_gpt, "system": "s"},
        {"conversation": roles},
        {"messages": json.dumps(talk), "system": "s"},
        {"instruction": "q", "input": "c", "output": "7", "text": "### q c 7", "system": "s"},
        {"instruction": "q\n\nc", "input": "", "output": "7", "system": "s"},
        {"instruction": "q", "context": "c", "response": "7", "system": "s"},
        {"Question": "q\n\nc", "Answer": 7, "system_prompt": "s"},
        {"prompt": "q\n\nc", "response": "7", "system": "s"},
        {"prompt": "q\n\nc", "completion": "7", "system": "s"},
        {"prompt": talk[:2], "completion": "7"},
        {"input": "q\n\nc", "output": "7", "system": "s", "messages": None},
    )
    found += documents(
        {"a": "q", "b": "c", "c": "7", "d": "s", "messages": chat("other")},
        flags="--prompt-column a --context-column b --completion-column c --system-column d",
    )
    found += documents({"Dialog": talk}, flags="--messages-column Dialog")
    assert len(found) == 13
    for document in found:
        assert document.ids == ids_of(tokenizer, talk)
        assert counted_text(tokenizer, document) == ["7<|im_end|>"]

    plain, with_history = documents(
        {"prompt": "q", "response": "a"},
        {"instruction": "r", "output": "b", "history": [["q", "a"]]},
    )
    assert plain.ids == ids_of(tokenizer, chat("q", "a"))
    assert with_history.ids == ids_of(tokenizer, chat("q", "a", "r", "b"))
    (body,) = documents({"body": "Line", "key": "k"}, flags="--text-column body --id-column key")
    assert (counted_text(tokenizer, body), body.id) == (["Line<|im_end|>"], "k")
    with pytest.raises(SystemExit, match="no column 'anwser', which --completion-column names"):
        documents({"question": "q", "answer": "a"}, flags="--completion-column anwser")


def test_input_ids_count_where_their_labels_do():
    save_chat_tokenizer("m")
    found = documents(
        {
            "input_ids": [5, 6, 7, 8, 0],
            "labels": [-100, -100, 7, 8, 0],
            "attention_mask": [1] * 4 + [0],
        },
        {"input_ids": [5.0, 6, "7", 8], "completion_mask": [0, 0, 1, 1]},
        {"input_ids": [5, 6, 7, 8]},
    )
    assert [(x.ids, x.runs(), x.prompt) for x in found] == [
        *[([5, 6, 7, 8], [[7, 8]], [5, 6])] * 2,
        ([5, 6, 7, 8], [[6, 7, 8]], []),
    ]


def test_unfinished_completions_are_left_out(capsys):
    save_chat_tokenizer("m")
    Path("m/generation_config.json").write_text('{"eos_token_id": [301, 9]}')
    lines = [
        {"id": "a", "prompt": [5], "completion": [1], "finished": True},
        {"id": "b", "prompt": [5], "completion": [2], "finished": False},
        # The last release wrote these three.
        {"prompt": [5], "completion": [3, 301]},
        {"prompt": [5], "completion": [4, 9]},
        {"prompt": [5], "completion": [5]},
        {"id": 1, "prompt": [5], "completion": [6]},
    ]
    found = documents(*lines)
    assert [(x.id, x.ids[1]) for x in found] == [("a", 1), (None, 3), (None, 4), (1, 6)]
    assert "2 unfinished completions were left out" in capsys.readouterr().out
    assert json.loads(metadata()["stop_ids"]) == [301, 9]
    assert len(documents(*lines, flags="--keep-unfinished")) == 6


def test_a_mixture_has_each_source_as_often_as_its_weight():
    save_chat_tokenizer("m")
    write_lines("a:2", [{"id": f"a{i}", "text": f"a {i}"} for i in range(3)])
    write_lines("b=0.5", [{"id": f"b{i}", "body": f"b {i}"} for i in range(4)])

    def ids(flags):
        prepare_here(f"--model m --out docs --overwrite {flags}")
        return " ".join(x.id for x in read())

    assert ids("--data a:2 --data b=0.5 --text-column body") == "a0 a1 a2 b0 b1 b2 b3"
    mixed = "--weight 2 --data a:2 --data b=0.5 --text-column body --weight 0.5"
    assert ids(mixed) == "a0 a0 a1 a1 a2 a2 b0 b2"
    ids("--data a:2 --weight 3 --held-out held")
    assert len(read()) == 6 and len({x.id for x in read() + read("held")}) == 3


def test_prompts_are_held_out_by_their_hash():
    save_chat_tokenizer("m")

    def held_out(records):
        kept, held = documents(*records, flags="--held-out held"), read("held")
        assert len(kept) + len(held) == len(records)
        assert not {tuple(x.prompt) for x in kept} & {tuple(x.prompt) for x in held}
        return sorted(x.id for x in held)

    sums = [{"id": i, "question": f"{i} + 1?", "answer": i + 1} for i in range(90)]
    python = [{"id": i, "question": f"Python {i}?", "answer": "Yes"} for i in range(90, 100)]
    held = held_out(sums + python)
    assert len(held) == 10 and sum(id >= 90 for id in held) <= 4
    assert held_out(python + sums[::-1]) == held
    assert held_out(sums + python + [x | {"answer": "No"} for x in sums + python]) == sorted(
        held * 2
    )
    many = [{"id": i, "prompt": [i % 300, i // 300], "completion": [1]} for i in range(12000)]
    held = held_out(many)
    assert len(held) == 1000 and 400 < sum(id < 6000 for id in held) < 600
    with pytest.raises(SystemExit, match="two different prompts"):
        held_out(sums[:1] * 5)


def test_a_conversation_is_rendered_three_times_however_long_it_is(monkeypatch):
    from fusel_prepare.template import Template

    tokenizer = save_chat_tokenizer("m")
    talk = chat(*["Line 3?", "<think>Line</think> 7"] * 2000)
    write_lines("data.jsonl", [{"messages": talk}])
    rendered, apply = [], Template.apply

    def counting(self, messages, *more, **options):
        rendered.append(len(messages))
        return apply(self, messages, *more, **options)

    monkeypatch.setattr(Template, "apply", counting)
    prepare_here(DATA)
    assert sum(rendered) < 3.1 * len(talk)
    (document,) = read()
    assert document.ids == ids_of(tokenizer, talk)
    assert counted_text(tokenizer, document) == ["<think>Line</think> 7<|im_end|>"] * 2000


def test_a_template_stays_in_its_sandbox():
    save_chat_tokenizer("m", "{{ messages.append(1) }}" + CHATML)
    with pytest.raises(SystemExit, match="refuses it: .*unsafe"):
        documents({"messages": chat("q", "a")})
