"""A model's folder."""

import filecmp
import shutil
from pathlib import Path

from .outputs import commit, partial_file
from .sources import first_line, require_content

WEIGHTS = "model*.safetensors"
MODEL_FILES = ["*.json", WEIGHTS, "*.txt", "*.model", "*.tiktoken", "*.jinja"]


def model_folder(model: Path, copy: Path | None) -> Path:
    folder = located(str(model))
    if copy:
        copy_model(folder, copy)
    print(f"model: {copy or folder}", flush=True)
    return copy or folder


def located(model: str) -> Path:
    """A path that exists is never taken for a name on the hub."""
    if Path(model).exists():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        # Subfolders hold the weights in other formats, and the additional chat templates.
        others = [f"*/{pattern}" for pattern in MODEL_FILES if pattern != "*.jinja"]
        return Path(snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns=others))
    except Exception as error:  # The hub's client raises many kinds, which vary by version.
        cause = first_line(error)
        raise SystemExit(f"{model}: this is no folder, and could not be fetched: {cause}") from None


def copy_model(source: Path, folder: Path) -> None:
    if not any(source.glob(WEIGHTS)):
        raise SystemExit(
            f"{source}: this model has no {WEIGHTS}, and fusel reads no other weights, such as "
            "pytorch_model.bin; load it in transformers, and save it with save_pretrained"
        )
    # The hub's cache may hold more of this model than was asked for.
    patterns = [*MODEL_FILES, "additional_chat_templates/*.jinja"]
    names = {path.relative_to(source) for pattern in patterns for path in source.glob(pattern)}
    for name in names:
        require_content(source / name)
        if (folder / name).exists() and not filecmp.cmp(source / name, folder / name, False):
            raise SystemExit(f"{folder / name}: this is not that model's; choose another folder")
    for name in names:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(source / name, "rb") as original, partial_file(folder / name) as copy:
                shutil.copyfileobj(original, copy)
                commit({folder / name: copy})
