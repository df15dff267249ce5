"""Draws the results of fusel-bench, fusel-compare and fusel-distill as PNG files."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from results import Result, read_json, read_lines, read_results

STYLES = {"dense": "#d55e00", "fused": "#0072b2", "floor": "#777777"}
UNITS = {"ms": "ms", "mib": "peak MiB"}
HEAD_LOSSES = {
    "jsd_heads": "JSD between two heads",
    "ce_head": "Cross-entropy",
    "topk_head": "Top-k KL",
}


def log_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def by_rows(results: list[Result], title: str) -> Figure | None:
    """Time and memory by N, for each workload that ran at three or more."""
    families = defaultdict(list)
    for result in results:
        if result.group != "sweep":
            families[" ".join(result.parts[:2] + result.parts[3:])].append(result)
    series = {name: runs for name, runs in families.items() if len(runs) >= 3}
    if not series:
        return None
    figure = Figure(figsize=(3.6 * len(series), 5.6), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(2, len(series), squeeze=False)
    for column, (name, runs) in enumerate(series.items()):
        runs.sort(key=lambda run: run.size("rows"))
        grid[0, column].set_title(name, fontsize=9)
        for axes, (unit, label) in zip(grid[:, column], UNITS.items(), strict=True):
            for way, color in STYLES.items():
                key, style = f"{way}_{unit}", ":" if way == "floor" else "o-"
                if points := [(x.size("rows"), x.figures[key]) for x in runs if key in x.figures]:
                    axes.plot(*zip(*points, strict=True), style, color=color, label=way)
            log_axes(axes, "rows", label)
    grid[1, 0].legend(*grid[0, 0].get_legend_handles_labels(), loc="upper left")
    return figure


def sweep(results: list[Result], title: str) -> Figure | None:
    """Time against memory as chunk_rows grows."""
    runs = [run for run in results if run.group == "sweep" and "fused_ms" in run.figures]
    if not runs:
        return None
    runs.sort(key=lambda run: run.size("chunk_rows"))
    points = [(run.figures["fused_mib"], run.figures["fused_ms"]) for run in runs]
    best = min(ms for _, ms in points)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.set_title(f"{title}: {' '.join(runs[0].parts[:-1])}", fontsize=10)
    axes.plot(*zip(*points, strict=True), "o-", color=STYLES["fused"], label="fused, by chunk_rows")
    for run, point in zip(runs, points, strict=True):
        label = str(run.size("chunk_rows"))
        axes.annotate(label, point, xytext=(6, 6), textcoords="offset points", fontsize=8)
    knee = next(point for point in points if point[1] <= 1.5 * best)
    axes.plot(*knee, "ok", ms=13, mfc="none", label="knee: first within 50% of the best")
    if "dense_ms" in (last := runs[-1].figures):
        axes.plot(last["dense_mib"], last["dense_ms"], "s", color=STYLES["dense"], label="dense")
    log_axes(axes, "peak MiB", "ms")
    axes.margins(0.1)
    axes.legend()
    return figure


def against_peers(report: dict[str, Any]) -> Figure | None:
    """Time against memory, for the first workload of each kind that has a head."""
    firsts: dict[str, dict[str, Any]] = {}
    for row in report["workloads"]:
        if (kind := row["name"].split("/")[0]) in HEAD_LOSSES:
            firsts.setdefault(kind, row)
    if not firsts:
        return None
    figure = Figure(figsize=(3.7 * len(firsts), 3.9), layout="constrained")
    figure.suptitle(f"Forward and backward, {report['device_name']}")
    grid = figure.subplots(1, len(firsts), squeeze=False)[0]
    for axes, (kind, row) in zip(grid, firsts.items(), strict=True):
        sizes = " ".join(row["name"].split("/")[1:5])
        axes.set_title(f"{HEAD_LOSSES[kind]}\n{sizes}", fontsize=9)
        axes.axhline(row["floor_ms"], ls=":", color=STYLES["floor"], label="GEMMs alone")
        for name, way in row["ways"].items():
            if "mib" not in way or name == "fusel, C++":
                continue
            point = way["mib"], way["ms"]
            axes.plot(*point, "o", color=STYLES["fused" if "fusel" in name else "dense"])
            drop = -13 if name in ("CCE unfiltered", "fusel.torch") else 6  # clear of neighbours
            axes.annotate(name, point, xytext=(0, drop), textcoords="offset points", ha="center")
        log_axes(axes, "peak MiB", "ms")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.margins(0.2)
    grid[0].legend(loc="upper left")
    return figure


def loss_curves(comparison: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    # The ways that agree coincide, so each is drawn thinner than the one before.
    for method in comparison["methods"]:
        name, losses = method["name"], method["losses"]
        width, alpha = (5, 0.4) if name.endswith("dense") else (2.5 if name == "fused" else 1, 1)
        axes.plot(range(1, len(losses) + 1), losses, lw=width, alpha=alpha, label=name)
    title = f"{Path(comparison['text']).name}, {comparison['device_name']}"
    axes.set(xlabel="step", ylabel="loss", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def training(paths: list[Path]) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    loss, held_out = figure.subplots(1, 2)
    logs = [read_lines(path) for path in paths]
    has_kl = all(any("eval_kl" in record for record in records) for records in logs)
    score, name = ("eval_kl", "KL") if has_kl else ("eval_perplexity", "perplexity")
    for records in logs:
        for axes, key, style in ((loss, "loss", "-"), (held_out, score, "o-")):
            points = [record for record in records if key in record]
            axes.plot([r["step"] for r in points], [r[key] for r in points], style)
    loss.set(xlabel="step", ylabel="loss")
    if has_kl:
        log_axes(held_out, "", "")
    held_out.set(xlabel="step", ylabel=f"held-out {name}", xscale="linear")
    loss.legend(loss.get_lines(), [path.resolve().parent.name for path in paths])
    return figure


def whole_steps(report: Any) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"A whole distillation step on an {report['device']}")
    names = list(report["steps"])
    ways = {
        "fusel": ("fusel-distill", STYLES["fused"]),
        "mixed": ("compiled PyTorch with our loss", "#009e73"),
        "compiled": ("compiled PyTorch", STYLES["dense"]),
    }
    steps = report["steps"].values()
    ways = {way: style for way, style in ways.items() if any(way in run for run in steps)}
    height = 0.84 / max(1, len(ways))
    time, memory = figure.subplots(1, 2, sharey=True)
    for axes, key, unit, label in ((time, "ms", 1, "ms"), (memory, "mib", 1024, "peak GiB")):
        for i, (way, (title, color)) in enumerate(ways.items()):
            runs = {at: run[way] for at, run in enumerate(steps) if way in run}
            places = [at + height * (i - (len(ways) - 1) / 2) for at in runs]
            values = [run[key] / unit for run in runs.values()]
            bars = axes.barh(places, values, height, color=color, label=title)
            axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=2)
        axes.set(xlabel=label, yticks=range(len(names)), yticklabels=names)
        axes.margins(x=0.1, y=0.02)
    time.invert_yaxis()
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, help="from fusel-bench --benchmark_out")
    parser.add_argument("--peers", type=Path, help="from peers.py --json")
    parser.add_argument("--compare", type=Path, help="from fusel-compare --json")
    parser.add_argument("--log", type=Path, nargs="+", help="from fusel-distill train")
    parser.add_argument("--steps", type=Path, help="from train_step.py --json")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    args = parser.parse_args()
    if not (args.bench or args.peers or args.compare or args.log or args.steps):
        parser.error("give --bench, --peers, --compare, --log or --steps")

    matplotlib.rcParams["text.parse_math"] = False  # a $ in a file's name is just a $
    figures: dict[str, Figure | None] = {}
    if args.bench:
        context, results = read_results(args.bench)
        figures["rows"] = by_rows(results, context["device_name"])
        figures["sweep"] = sweep(results, context["device_name"])
    if args.peers:
        figures["peers"] = against_peers(read_json(args.peers, "workloads"))
    if args.compare:
        figures["losses"] = loss_curves(read_json(args.compare, "methods"))
    if args.log:
        figures["training"] = training(args.log)
    if args.steps:
        figures["steps"] = whole_steps(read_json(args.steps, "steps"))
    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        path = args.out / f"{name}.png"
        if figure is not None:
            figure.savefig(path, dpi=100)
        print(path if figure is not None else f"{path}: left out, as the results have no such runs")


if __name__ == "__main__":
    main()
