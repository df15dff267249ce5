"""Reads the JSON that the programs write."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def read_json(path: Path, key: str) -> Any:
    """The file's object, which must have `key`. Exits with the cause if it cannot be had."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {error}") from None
    if not isinstance(content, dict) or key not in content:
        raise SystemExit(f'{path}: there is no "{key}" in it; is it the right file?')
    return content


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A training log. Half a last line, as a run in progress may have, is left out."""
    records = []
    try:
        lines = path.read_bytes().strip().splitlines()
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            if number < len(lines):
                raise SystemExit(f"{path}:{number}: {error}") from None
    return records


@dataclass(frozen=True)
class Result:
    """One workload. Its name is like ce_head/bf16/N8192/V151936/H1024/unit_normal."""

    name: str
    group: str
    figures: dict[str, float]

    @property
    def kind(self) -> str:
        return self.parts[0]

    @property
    def parts(self) -> list[str]:
        return self.name.split("/")

    def size(self, key: str) -> int:
        return int(self.figures[key])


def read_results(path: Path) -> tuple[dict[str, Any], list[Result]]:
    """The run's context, and its workloads."""
    content = read_json(path, "benchmarks")
    return content["context"], [
        Result(
            entry["name"].split("/iterations:")[0],
            entry["label"],
            {key: value for key, value in entry.items() if isinstance(value, float)},
        )
        for entry in content["benchmarks"]
        if "label" in entry
    ]
