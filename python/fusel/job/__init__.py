"""The command `fusel`: from a teacher's name to a student that answers. It imports no PyTorch."""

import sys

USAGE = """\
usage: fusel COMMAND [--help]

  run     distil a teacher into a student that can be uploaded
  ask     put a question to a model, or talk with it
  decode  print the answers of `fusel-distill generate` as text"""


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "run":
        from .stages import run

        run(words)
    elif command in ("ask", "decode"):
        from .answers import ask, decode

        (ask if command == "ask" else decode)(words)
    else:
        raise SystemExit(f"fusel: there is no command {command!r:.60}\n{USAGE}")


def start() -> None:
    from fusel_prepare import guarded

    guarded(main)
