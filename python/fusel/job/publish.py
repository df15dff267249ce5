"""Copies the student to --out. A file there is replaced only if this job has put it there."""

import json
from collections.abc import Iterable
from pathlib import Path

from fusel_prepare.formats import blocks, hashed
from fusel_prepare.outputs import PARTIAL, commit, partial_file

RECORD, VERSION = "published.json", 1


def write_file(path: Path, pieces: Iterable[bytes]) -> None:
    with partial_file(path) as file:
        file.writelines(pieces)
        commit({path: file})


def content_of(path: Path) -> Iterable[bytes]:
    with open(path, "rb") as file:
        yield from blocks(file, 0, path.stat().st_size)


def files_in(folder: Path) -> dict[str, Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    named = {str(path.relative_to(folder)): path for path in found}
    return {name: path for name, path in named.items() if name[0] != "." and PARTIAL not in name}


def published(work: Path) -> dict[str, list[str]]:
    """The hashes that each of our files may have."""
    if not (work / RECORD).exists():
        return {}
    try:
        record = json.loads((work / RECORD).read_bytes())
        if record["version"] == VERSION:
            return dict(record["files"])
    except (ValueError, KeyError, TypeError):
        pass
    raise SystemExit(f"{work / RECORD}: this is no record of version {VERSION}")


def require_room(out: Path, work: Path) -> dict[str, str]:
    """Returns the hashes of the files in `out`."""
    if out.exists() and not out.is_dir():
        raise SystemExit(f"{out}: --out must be a folder")
    ours, found = published(work), {}
    for name, path in files_in(out).items():
        found[name] = hashed(content_of(path)) if name in ours else ""
        if found[name] not in ours.get(name, []):
            raise SystemExit(
                f"{path}: this job did not write this file, or it has changed; "
                "move it, or choose another --out"
            )
    return found


def publish(model: Path, texts: dict[str, str], out: Path, work: Path) -> None:
    files, old = files_in(model), require_room(out, work)

    def content(name: str) -> Iterable[bytes]:
        return [texts[name].encode()] if name in texts else content_of(files[name])

    # The weights come last, so a folder that has them has all.
    names = sorted([*texts, *files], key=lambda name: name == "model.safetensors")
    new = {name: hashed(content(name)) for name in names}
    either = {name: [x[name] for x in (old, new) if name in x] for name in old | new}
    record = {"format": "fusel-published", "version": VERSION, "files": either}
    write_file(work / RECORD, [json.dumps(record, indent=2).encode()])
    for name in old.keys() - new.keys():
        (out / name).unlink()
    for name in names:
        if old.get(name) != new[name]:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(out / name, content(name))
