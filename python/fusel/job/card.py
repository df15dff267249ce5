"""The student's README.md, and its curves."""

import json
import math
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from .recipe import Recipe
from .tracking import Record


def as_text(text: str) -> str:
    """Neither HTML nor Markdown finds any markup in it."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)  # HTML has no such characters.
    escaped = re.sub(r"[^\w .,\n]|_", lambda found: f"&#{ord(found[0])};", text)
    return escaped.replace("\n", "<br>")


def size_of(model: Path) -> str:
    count = 0
    opened: Any = safe_open
    for path in model.glob("model*.safetensors"):
        with opened(path, "numpy") as file:
            names = file.keys()
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return f"{count / 1e6:,.1f} million" if count >= 1e6 else f"{count:,}"


def table(rows: list[list[str]]) -> str:
    """The first row is its head. It is HTML, as Markdown's tables take no line breaks."""
    lines = [
        "".join(f"<{tag}>{as_text(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    ]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def card(
    recipe: Recipe,
    name: str,
    teacher: Path,
    student: Path,
    log: list[Record],
    answers: list[tuple[Record, Record]],
) -> str:
    scored = [record for record in log if record.get("eval_loss") is not None]
    first, best = scored[0], min(scored, key=lambda record: record["eval_loss"])
    source = recipe.needed("teacher")
    head = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    head |= {} if Path(source).exists() else {"base_model": source}
    scores = [["", "Step", "KL from the teacher", "Agreement on the likeliest token"]]
    for when, x in {"Before": first, "After": best}.items():
        scores.append(
            [when, str(x["step"]), f"{x['eval_kl']:.4f}", f"{x['eval_top1_agreement']:.1%}"]
        )
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in head.items()) + "---",
        f"# {as_text(name)}",
        f"A model of {size_of(student)} parameters, distilled with fusel from {as_text(source)}, "
        f"which has {size_of(teacher)}.",
        "## On held-out data",
        table(scores),
        "![The training loss and the held-out KL](curves.svg)",
    ]
    if answers:
        rows = [
            [pair[0]["prompt"], *(x["completion"] + ("" if x["finished"] else " …") for x in pair)]
            for pair in answers
        ]
        parts += ["## Held-out questions", "Both models take their likeliest token."]
        parts.append(table([["Prompt", "Teacher", "Student"], *rows]))
    # An indented block has no fence that a value could close.
    toml = "\n".join(f"    {line}".rstrip() for line in recipe.to_toml().split("\n"))
    parts += ["## Recipe", "`fusel run --config` takes this file.", toml.rstrip()]
    return "\n\n".join(parts) + "\n"


def curves(log: list[Record]) -> str:
    """SVG, with a logarithmic axis."""
    lines = {
        label: [(x["step"], math.log10(x[key])) for x in log if (x.get(key) or 0) > 0]
        for label, key in {"training loss": "loss", "held-out KL": "eval_kl"}.items()
    }
    heights = [y for points in lines.values() for _, y in points] or [0]
    low, high, steps = min(heights) - 0.05, max(heights) + 0.05, max(1, log[-1]["step"])

    def place(step: float, height: float) -> tuple[float, float]:
        return round(70 + 540 * step / steps, 1), round(
            280 - 250 * (height - low) / (high - low), 1
        )

    parts = ['<rect width="640" height="320" fill="white"/>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        height, step = low + share * (high - low), round(share * steps)
        x, y = place(step, height)
        parts.append(f'<path d="M70 {y}H610" stroke="#ddd"/>')
        parts.append(f'<text x="62" y="{y + 4}" text-anchor="end">{10**height:.3g}</text>')
        parts.append(f'<text x="{x}" y="300" text-anchor="middle">step {step}</text>')
    for i, (label, color) in enumerate(zip(lines, ("#1f77b4", "#d62728"), strict=True)):
        points = lines[label][:: max(1, len(lines[label]) // 1000)]
        path = " ".join("{},{}".format(*place(*point)) for point in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}"/>')
        parts.append(f'<text x="{400 + 110 * i}" y="18" fill="{color}">{label}</text>')
    size = 'width="640" height="320" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
