"""Fetches a Hugging Face model, and tokenizes data with its tokenizer, for fusel-distill."""

import os
import signal
import sys
from collections.abc import Callable


def start() -> None:
    def run() -> None:
        from .command import main

        main()

    guarded(run)


def guarded(command: Callable[[], None]) -> None:
    """Runs a command, and turns the errors that a user can mend into one line."""
    # No command needs PyTorch, but some versions of `transformers` take seconds to import it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        command()
    except ModuleNotFoundError as missing:
        needed = "datasets huggingface_hub jinja2 numpy pyarrow 'tokenizers<1' tomli-w"
        needed += " transformers xxhash"
        raise SystemExit(f"{missing}; run: pip install {needed}") from None
    except (OSError, LookupError, UnicodeError) as error:
        raise SystemExit(str(error)) from None
    except KeyboardInterrupt:
        # A shell goes on with its script unless the command dies of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
