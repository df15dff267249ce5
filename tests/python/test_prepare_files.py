"""fusel-prepare --data: the files that it reads, and what it says of bad ones."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from pathlib import Path

import datasets
import pyarrow
import pytest
from conftest import prepare_here, snapshot
from models import CHATML, chat, save_chat_tokenizer, write_lines
from prepared import DATA, assistant, call, counted_text, documents, read, user
from pyarrow import feather, parquet

# A reader that guesses types would change each of these answers.
ANSWERS = ["007", "NA", "2024-01-01", 'a "b",\nc; d', "café \u2028\x85 1.50", "null"]
ROWS = [{"id": f"r{i}", "question": f"Why {i}?", "answer": x} for i, x in enumerate(ANSWERS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def tokenizer(in_scratch_folder):
    return save_chat_tokenizer("m")


def prepared(source, flags=""):
    prepare_here(f"--model m --data {source} --out docs --overwrite {flags}")
    return read()


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data.jsonl", LINES)


def test_each_container_gives_the_same_documents(tokenizer):
    clean = documents(*ROWS)
    assert [counted_text(tokenizer, x) for x in clean] == [[f"{x}<|im_end|>"] for x in ANSWERS]
    rows = pyarrow.Table.from_pylist(ROWS)
    for name, content in {
        "windows[1]*.json": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        ".powershell": LINES.rstrip().encode("utf-16"),
        "a::b#c?%20.jsonl": LINES.replace("\n", "\n\ufeff", 1).encode(),
        "pasted.jsonl": ("```json\n// Six\n" + LINES.replace("\n", ",\n") + "```\n").encode(),
        "pasted.json": f"```json\n// Six [\n{json.dumps(ROWS, indent=1)}\n```".encode(),
        "not-really.gz": LINES.encode(),
        "array.json": json.dumps(ROWS).encode(),
        "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
        "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
        "data.csv": table(",").encode(),
        "excel.csv": ("My questions\r\n\r\n" + table(";") + ";;\r\n").encode("utf-8-sig"),
        "data.tsv": table("\t").encode("utf-16"),
        "data.csv.gz": gzip.compress(table(",").encode()),
        "data.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
        "data.jsonl.xz": lzma.compress(LINES.encode()),
        "data.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
        "data.zip": written(zipped),
        "data.parquet": written(lambda file: parquet.write_table(rows, file)),
        "data.arrow": written(lambda file: feather.write_feather(rows, file)),
    }.items():
        Path(name).write_bytes(content)
        assert prepared(name) == clean, name
    Path("old.csv").write_bytes("question,answer\nq,café\n".encode("cp1252"))
    assert counted_text(tokenizer, *prepared("old.csv", "--encoding cp1252")) == ["café<|im_end|>"]


def test_tables_that_were_joined_with_cat():
    Path("joined.csv").write_bytes(table(",").encode("utf-8-sig") * 5)
    assert prepared("joined.csv") == documents(*ROWS) * 5


def test_a_long_array_is_read_in_pieces():
    rows = [{"id": i, "text": "a" * (i % 7) + "] }, {"} for i in range(12000)]
    Path("data.json").write_text(json.dumps(rows, indent=1))
    assert prepared("data.json") == documents(*rows)


def test_one_schema_adds_nothing_to_a_calls_arguments():
    calls = "{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}"
    save_chat_tokenizer("m", CHATML.replace("<|im_end|>", calls + "<|im_end|>"))
    records = [
        {"messages": [user("q"), assistant(None, tool_calls=[call("f", arguments)])]}
        for arguments in ({"day": "2024-01-01"}, {"n": 2})
    ]
    unused = pyarrow.array([[], []], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    parquet.write_table(pyarrow.Table.from_pylist(records).append_column("x", unused), "structs")
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, features).to_parquet("json")
    assert prepared("structs") == prepared("json") == documents(*records)


def test_shards_in_a_folder_or_a_glob(capsys):
    clean = documents(*ROWS)
    Path("set[1]/more").mkdir(parents=True)
    write_lines("set[1]/a.jsonl", ROWS[:2])
    datasets.Dataset.from_list(ROWS[2:4]).to_parquet("b.parquet")
    Path("b.parquet").rename("set[1]/b.parquet")
    write_lines("set[1]/more/train-1.jsonl", ROWS[4:])
    write_lines("set[1]/test-0.jsonl", ROWS[:1])
    Path("set[1]/README.md").write_text("Questions")
    Path("set[1]/._a.jsonl").write_bytes(b"\0")
    assert prepared("set[1]") == clean
    assert "test-0.jsonl is left out" in capsys.readouterr().out
    assert prepared("set[1]", "--split test") == clean[:1]
    assert prepared("set*/[ab].*") == clean[:4]

    splits = {"train": ROWS[:4], "test": ROWS[4:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(x) for k, x in splits.items()})
    saved.save_to_disk("saved")
    assert prepared("saved") + prepared("saved", "--split test") == clean


CARD = """---
configs:
- config_name: easy
  data_files: [{split: train_sft, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: hard
  data_files: [{split: train, path: b.jsonl}]
---
"""


@pytest.mark.parametrize("name", ["clone", "someone/questions"])
def test_a_data_set_with_subsets_and_splits(name, monkeypatch, tmp_path):
    clean = documents(*ROWS)
    Path("clone").mkdir()
    Path("clone/README.md").write_text(CARD)
    write_lines("clone/a.jsonl", ROWS[:4])
    write_lines("clone/b.jsonl", ROWS[4:])
    load = datasets.load_dataset_builder

    def from_the_clone(asked, subset):
        assert asked == name
        return load(str(tmp_path / "clone"), subset, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", from_the_clone)
    assert prepared(name, "--subset easy --split train_sft") == clean[:4]
    assert prepared(name, "--subset hard") == clean[4:]
    with pytest.raises(SystemExit, match="pass --split, with one of: train_sft, test"):
        prepared(name, "--subset easy")
    with pytest.raises(SystemExit, match="--subset.*easy.*hard"):
        prepared(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
        (gzip.compress(LINES.encode())[:-20], "ended before"),
        (pyarrow.compress(LINES.encode(), "zstd", asbytes=True)[:-20], "Truncated"),
        (b'[{"text": "a"},\n{"text": "b"}', "line 2: .* cut short"),
        (b'[{"text": "a"},\n\n{"text" "b"}]', "line 3: this is not JSON"),
        (b"PAR1 and no more", "Parquet"),
        (b"Once upon a time", "neither JSON nor a table"),
        (b"question,answer\na,b,c\n", "line 2: it has more cells than the header"),
        (b'question,answer\n"a\na",b\nc,"d\ne,f\n', "line 4: this is not CSV"),
        (b"question,answer\ncaf\xe9,b\n", "line 2: .*--encoding"),
        (b"", "no documents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(content, cause):
    Path("file").write_bytes(content)
    before = snapshot()
    with pytest.raises(SystemExit, match=f"^file: .*{cause}"):
        prepared("file")
    assert snapshot() == before


def test_a_missing_file_is_named():
    with pytest.raises(SystemExit, match="^data/train.jsonl: there is no such file"):
        prepared("data/train.jsonl")


def with_call(arguments):
    turn = b'{"role": "assistant", "tool_calls": [{"name": "f", "arguments": %s}]}' % arguments
    return b'{"messages": [{"role": "user", "content": "q"}, %s]}' % turn


# Python 3.11 parses this depth and cannot render it. Later versions go deeper in both.
DEEP = 700 if sys.version_info < (3, 12) else 100000
BAD = [
    (b'{"text": "a"', "not JSON"),
    (b'{"text": "caf\xe9"}', "--encoding"),
    (b'{"text": "\\ud800"}', "surrogate"),
    (b"[" * 100000, "limits"),
    (with_call(b"[" * DEEP + b"]" * DEEP), "limits"),
    (with_call(b'"%s"' % (b"[" * 100000)), "limits"),
    (with_call(b'"{oops"'), "arguments must be JSON"),
    (b'{"text": "%s"}' % (b"a" * (1 << 25)), "at most 33554432 characters"),
    (b'["a"]', "must be an object"),
    (b'{"dialog": []}', "it has 'dialog', but no column such as"),
    (b'{"text": ["a"]}', '"text" must be text'),
    (b'{"question": "", "answer": "a"}', "question is empty"),
    (b'{"prompt": null, "completion": "a"}', "question is empty"),
    (b'{"question": "q", "history": 2}', '"history" must be a list'),
    (b'{"prompt": [1.5]}', "whole numbers"),
    (b'{"messages": []}', "at least one message"),
    (b'{"messages": [{"content": "a"}]}', 'no "role"'),
    (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', '"content" is not text'),
    (b'{"messages": [{"role": "user", "content": "robot"}]}', "refuses it: no robots"),
    (b'{"messages": [{"role": "asistant", "content": "a"}]}', "role 'asistant'"),
    (b'{"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]}', "must be 0 or 1"),
    (b'{"prompt": [1, -2]}', "no token id"),
    (b'{"input_ids": [1, 2], "labels": [2, -100]}', "not the next id"),
    (b'{"input_ids": [1, 2], "labels": [1]}', "as long as"),
]


def test_all_bad_records_are_listed_by_cause_and_nothing_is_lost(capsys):
    check = "{% if messages[0].content == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    save_chat_tokenizer("m", check + CHATML)
    good = documents({"text": "a"}, {"messages": chat("q", "a")})
    first, last = Path("data.jsonl").read_bytes().splitlines()
    Path("data.jsonl").write_bytes(b"\n".join([first, b"", *(line for line, _ in BAD), last]))
    before = snapshot()
    with pytest.raises(SystemExit, match=f"{len(BAD)} bad records; --skip-bad") as refusal:
        prepare_here(DATA)
    assert snapshot() == before

    assert prepared("data.jsonl", "--skip-bad") == good
    for said in (str(refusal.value), capsys.readouterr().out):
        assert said.count("nested past") == 1
        for number, (_, cause) in enumerate(BAD, 3):
            assert re.search(rf"^data.jsonl: .*line {number}\b.*: .*{cause}", said, re.M), cause
