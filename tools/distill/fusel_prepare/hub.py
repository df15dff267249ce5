"""A model's folder, and its tokenizer."""

import filecmp
import shutil
from pathlib import Path

from .files import replacing

MODEL_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.tiktoken", "*.jinja"]


def fetch(model: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Subfolders hold the weights in other formats, and the additional chat templates.
        others = [f"*/{pattern}" for pattern in MODEL_FILES if pattern != "*.jinja"]
        return Path(snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns=others))
    except Exception as error:  # The hub's client raises many kinds, which vary by version.
        cause = str(error).splitlines()[0]
        raise SystemExit(f"{model}: this is no folder, and could not be fetched: {cause}") from None


def copy_model(source: Path, folder: Path) -> None:
    # The hub's cache may hold more of this model than was asked for.
    patterns = [*MODEL_FILES, "additional_chat_templates/*.jinja"]
    names = {path.relative_to(source) for pattern in patterns for path in source.glob(pattern)}
    for name in names:
        if (folder / name).exists() and not filecmp.cmp(source / name, folder / name, False):
            raise SystemExit(f"{folder / name}: this is not that model's; choose another folder")
    for name in names:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(source / name, "rb") as original, replacing(folder / name) as copy:
                shutil.copyfileobj(original, copy)


def require_content(path: Path) -> None:
    if path.is_file():
        with open(path, "rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise SystemExit(f"{path}: this is a Git LFS pointer; run: git lfs pull")
