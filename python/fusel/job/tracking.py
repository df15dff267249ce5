"""Sends a run's log to TensorBoard or to Weights & Biases, while it grows."""

import importlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .publish import write_file

Record = dict[str, Any]
MODULES = {"tensorboard": "tensorboard.summary", "wandb": "wandb"}


class Tail:
    """Reads the whole lines that a log has gained."""

    def __init__(self, path: Path) -> None:
        self.path, self.start, self.last_line = path, 0, b""

    def read(self) -> list[Record]:
        if not self.path.exists():
            return []
        with open(self.path, "rb") as file:
            file.seek(self.start)
            # A run that resumes cuts its log back to the checkpoint, and writes on from there.
            if file.read(len(self.last_line)) != self.last_line:
                self.start, self.last_line = file.seek(0), b""
            lines = [line for line in file.read().splitlines(True) if line.endswith(b"\n")]
        for line in lines:
            self.start, self.last_line = self.start + len(self.last_line), line
        return [json.loads(line) for line in lines]


class Tracker:
    def __init__(self, name: str | None, work: Path) -> None:
        if name is not None and name not in MODULES:
            raise SystemExit(f"fusel run: --report-to is {name!r}, not {' or '.join(MODULES)}")
        try:
            self.library: Any = name and importlib.import_module(MODULES[name])
        except ModuleNotFoundError as missing:
            raise SystemExit(f"{missing}; run: pip install {name}") from None
        self.name, self.work = name, work

    @contextmanager
    def writer(self) -> Iterator[Callable[[int, Record], None]]:
        if self.name == "wandb":
            kept = self.work / "wandb-id"
            earlier = kept.read_text() if kept.exists() else None
            with self.library.init(dir=self.work, id=earlier, resume="allow") as run:
                write_file(kept, [run.id.encode()])
                yield lambda step, numbers: run.log(numbers, step=step)
            return
        events = self.library.Writer(str(self.work / "tensorboard"))

        def write(step: int, numbers: Record) -> None:
            for tag, number in numbers.items():
                events.add_scalar(tag, number, step)

        try:
            yield write
        finally:
            events.close()

    @contextmanager
    def following(self, log: Path) -> Iterator[Callable[[], None]]:
        """Gives a function that sends each step which has not been sent, by this job or before."""
        if self.name is None:
            yield lambda: None
            return
        mark, tail = self.work / f"{self.name}-step", Tail(log)
        with self.writer() as write:

            def send() -> None:
                sent = int(mark.read_text()) if mark.exists() else -1
                records = [record for record in tail.read() if record["step"] > sent]
                for record in records:
                    numbers = {x: float(record[x]) for x in record if record[x] is not None}
                    write(int(numbers.pop("step")), numbers)
                if records:
                    write_file(mark, [str(records[-1]["step"]).encode()])

            yield send
