"""Fetches a Hugging Face model, and tokenizes data with its tokenizer, for fusel-distill."""


def start() -> None:
    """Runs the command, and turns the errors that a user can mend into one line."""
    try:
        from .command import main

        main()
    except ModuleNotFoundError as missing:
        needed = "datasets huggingface_hub jinja2 'tokenizers<1' transformers xxhash"
        raise SystemExit(f"{missing}; run: pip install {needed}") from None
    except (OSError, LookupError, UnicodeError) as error:
        raise SystemExit(str(error)) from None
