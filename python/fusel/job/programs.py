"""Runs fusel-prepare and the commands of fusel-distill."""

import functools
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from fusel._commands import DISTILL, environment

PREPARE = [sys.executable, "-c", "import fusel_prepare; fusel_prepare.start()"]


def command_of(stage: str) -> list[str]:
    return PREPARE if stage == "prepare" else [str(DISTILL), stage]


def output_of(stage: str, words: Sequence[object]) -> str:
    """What it says on stderr is shown only if it fails."""
    command = [*command_of(stage), *map(str, words)]
    done = subprocess.run(
        command, env=environment(), capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode != 0:
        raise SystemExit(done.stderr.strip() or f"fusel: {stage} ended with {done.returncode}")
    return done.stdout


@functools.cache
def flags_of(stage: str) -> set[str]:
    return set(re.findall(r"^ {2,4}--([a-z][a-z-]*)", output_of(stage, ["--help"]), re.MULTILINE))


def execute(
    stage: str,
    words: Sequence[object],
    launcher: Sequence[str] = (),
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """The program shows its own progress. If it fails or is stopped, so is this one."""
    command = [*launcher, *command_of(stage), *map(str, words)]
    with subprocess.Popen(command, env=environment()) as child:
        # A terminal sends Ctrl-C to the child too, which must have the time to save.
        earlier = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
        for number in (signal.SIGTERM, signal.SIGUSR1):
            earlier[number] = signal.signal(number, lambda sent, _: child.send_signal(sent))
        try:
            while child.returncode is None:
                try:
                    child.wait(1)
                except subprocess.TimeoutExpired:
                    meanwhile()
        finally:
            child.terminate()
            for number, handler in earlier.items():
                signal.signal(number, handler)
    meanwhile()
    if child.returncode != 0:
        print(f"fusel: {stage} has stopped; the same command goes on from there", file=sys.stderr)
        raise SystemExit(child.returncode if child.returncode > 0 else 128 - child.returncode)
