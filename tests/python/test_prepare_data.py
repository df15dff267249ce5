"""fusel-prepare --data: which tokens count, and which files it reads."""

import gzip
import json
from pathlib import Path

import datasets
import pyarrow
import pytest
from conftest import distill, prepare, prepare_here, refused, snapshot
from models import CHATML, END, chat, read_documents, save_chat_tokenizer, write_lines
from pyarrow import parquet
from tokenizers import AddedToken

DATA = "--model m --data data.jsonl --out docs"
TALK = chat("Line 3?", "7 of the page.", "Line 3?", "<think>\nLine\n</think>\n\nLine 3?")
LOOP = "{% for m in messages %}BODY{% endfor %}"
# Each has the habit of a published template that makes its turns hard to find.
TEMPLATES = {
    "plain": (CHATML, ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"]),
    "only the last turn keeps its reasoning": (
        CHATML.replace(
            "{{ m.content }}",
            "{% set said = m.content.split('</think>')[-1].strip() %}"
            "{% if loop.last and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
            "{{ said }}",
        ),
        ["7 of the page.<|im_end|>", "<think>\n\n</think>\n\nLine 3?<|im_end|>"],
    ),
    "a token ends the whole": (
        CHATML.replace("{% endif %}", "{% else %}{{ bos_token }}{% endif %}"),
        ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"],
    ),
    "the generation prompt opens a reasoning that the history lacks": (
        CHATML.replace("assistant\n", "assistant\n[thinking]"),
        ["7 of the page.<|im_end|>", TALK[3]["content"] + "<|im_end|>"],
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


def counted_runs(tokenizer, document):
    ids, counted = document
    runs = ids.split(counted.unique_consecutive(return_counts=True)[1].tolist())
    return [tokenizer.decode(run) for run in runs[1::2]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_count(name):
    template, expected = TEMPLATES[name]
    tokenizer = save_chat_tokenizer("m", template)
    write_lines("data.jsonl", [{"messages": TALK}])
    prepare_here(DATA)
    (document,) = read_documents("docs")
    assert document[0].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert counted_runs(tokenizer, document) == expected


def test_a_call_of_a_tool_counts_and_its_result_does_not():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    template = "{{ tools | length }}" + CHATML.replace("<|im_end|>", calls + "<|im_end|>")
    tokenizer = save_chat_tokenizer("m", template)
    function = {"name": "f", "arguments": {"day": "2024-01-01"}}
    messages = [
        *chat("When?"),
        {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": [{"type": "text", "text": "At noon."}]},
    ]
    other = {"role": "assistant", "tool_calls": [{"function": {"arguments": {"n": 2}}}]}
    write_lines("data.jsonl", [{"messages": messages, "tools": [{"name": "f"}]}])
    prepare_here(DATA)
    (document,) = read_documents("docs")

    # Neither Parquet's one schema nor OpenAI's arguments in a string change it.
    messages[3]["content"] = "At noon."
    records = [{"messages": m, "tools": [{"name": "f"}]} for m in (messages, [other])]
    table = pyarrow.Table.from_pylist(records)
    unused = pyarrow.array([[], []], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    parquet.write_table(table.append_column("unused", unused), "rows")
    messages[1] |= {"tool_calls": [{"function": function | {"arguments": '{"day": "2024-01-01"}'}}]}
    write_lines("data.jsonl", records)
    for name in ("rows", "data.jsonl"):
        prepare_here(f"--model m --data {name} --out again")
        assert counted_runs(tokenizer, read_documents("again")[0]) == counted_runs(
            tokenizer, document
        )
    assert tokenizer.decode(document[0]).startswith("1<|im_start|>")
    assert counted_runs(tokenizer, document) == [
        f"{json.dumps(function)}<|im_end|>",
        "At noon.<|im_end|>",
    ]


def test_a_generation_prompt_that_takes_in_a_space_does_not_count():
    tokenizer = save_chat_tokenizer(
        "m",
        CHATML.replace("<|im_start|>{{ m.role }}\n", "<{{ m.role }}>").replace(
            "<|im_start|>assistant\n", "<assistant>"
        ),
    )
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True)], special_tokens=True)
    tokenizer.save_pretrained("m")
    write_lines("data.jsonl", [{"messages": chat("q", " x")}])
    prepare_here(DATA)
    assert counted_runs(tokenizer, read_documents("docs")[0]) == ["x<|im_end|>"]


def test_each_kind_of_record(capsys):
    save_chat_tokenizer("m")
    user, assistant = "<|im_start|>user\nq<|im_end|>\n", "<|im_start|>assistant\n"
    cases = [
        ({"text": "Line 1"}, f"{END}⟦Line 1<|im_end|>⟧"),
        ({"prompt": "Line", "completion": " 1", "id": 5}, f"{END}Line⟦ 1<|im_end|>⟧"),
        ({"prompt": "Line"}, f"{END}Line"),
        ({"prompt": [0], "completion": [301]}, f"{END}⟦<|im_end|>⟧"),
        ({"messages": chat("q")}, user + assistant),
        (
            {"prompt": chat("q", "a", "q"), "completion": chat("", "b")[1:]},
            f"{user}{assistant}a<|im_end|>\n{user}{assistant}⟦b<|im_end|>⟧\n",
        ),
    ]
    write_lines("data.jsonl", [record for record, _ in cases] + [{"text": ""}])
    prepare_here(f"{DATA} --show 6")
    shown = capsys.readouterr().out
    for number, (_, text) in enumerate(cases, 1):
        assert f"--- line {number}\n{text}\n" in shown
    assert "2 documents have nothing to count" in shown and "1 empty" in shown

    prepare_here(f"{DATA} --count-all")
    assert all(counted[1:].all() for _, counted in read_documents("docs"))


def test_files_as_people_save_them():
    save_chat_tokenizer("m")
    records = [{"messages": chat(f"café \u2028\x85 {i}", "2024-01-01")} for i in range(25)]
    records[3]["messages"][0]["name"] = "someone"
    write_lines("data.jsonl", records)
    prepare(f"{DATA} --held-out held")
    clean = Path("docs").read_bytes(), Path("held").read_bytes()
    assert [len(read_documents(name)) for name in ("docs", "held")] == [23, 2]

    text = Path("data.jsonl").read_text("utf-8")
    datasets.Dataset.from_list(records).to_parquet("rows")
    for name, content in {
        "windows [1].json": text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        ".powershell": text.rstrip().encode("utf-16"),
        "joined.jsonl": text.replace("\n", "\n\ufeff", 1).encode(),
        "data.jsonl.gz": gzip.compress(text.encode()),
        "data.parquet": Path("rows").read_bytes(),
    }.items():
        name = name.replace(" ", "")
        Path(name).write_bytes(content)
        prepare_here(f"--model m --data {name} --out docs --held-out held")
        assert (Path("docs").read_bytes(), Path("held").read_bytes()) == clean, name


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"text": "caf\xe9"}', "--encoding"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b"[" * 100000, "limits"),
        (b'["a"]', "must be an object"),
        (b'{"conversations": []}', "'conversations'"),
        (b'{"text": 5}', "'text' \\(int\\)"),
        (b'{"messages": []}', "at least one message"),
        (b'{"messages": [{"content": "a"}]}', 'message 1 has no "role"'),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', '"content"'),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "refuses it: no robots"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "role 'gpt'"),
        (b'{"prompt": [{"role": "user", "content": "a"}], "completion": "b"}', '"completion" must'),
        (b'{"prompt": [1, -2]}', "-2 is no token id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_and_nothing_is_lost(line, cause):
    check = "{% if messages[0].role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    save_chat_tokenizer("m", check + CHATML)
    write_lines("data.jsonl", [{"text": "a"}])
    prepare_here(DATA)
    Path("data.jsonl").write_bytes(b'{"text": "b"}\n\n' + line + b"\n")
    before = snapshot()
    with pytest.raises(SystemExit, match=f"^data.jsonl: line 3: .*{cause}"):
        prepare_here(DATA)
    assert snapshot() == before


def test_a_damaged_file_is_refused():
    save_chat_tokenizer("m")
    write_lines("data.jsonl", [{"messages": TALK}])
    prepare_here(DATA)
    train = "train --tokens docs --vocab-size 320 --layers 1 --width 8 --steps 1 --out"
    distill(train, "run")
    whole = Path("docs").read_bytes()
    Path("docs").write_bytes(whole[:-1] + b"\1")
    assert "damaged" in refused(train, "other")
