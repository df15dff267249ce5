"""Compares a run of fusel-bench with an earlier one, and fails if a loss has become slower.

Times count as ratios to their floors, so the two runs need only be from the same kind of device.
h200.json has the recorded ratios of an H200.
"""

import argparse
from pathlib import Path

from results import read_results


def ratios(path: Path) -> tuple[str, dict[str, float]]:
    context, results = read_results(path)
    timed = (result for result in results if "ratio" in result.figures)
    return context["device_name"], {result.name: result.figures["ratio"] for result in timed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recorded", type=Path, help="from fusel-bench --benchmark_out")
    parser.add_argument("new", type=Path)
    parser.add_argument("--most", type=float, default=0.05, help="the share that a ratio may grow")
    args = parser.parse_args()
    (device, before), (other, now) = ratios(args.recorded), ratios(args.new)
    if device != other:
        raise SystemExit(f"one run is from {device}, and the other from {other}")
    changes = {name: now[name] / before[name] - 1 for name in now if name in before}
    if not changes:
        raise SystemExit("the two runs have no workload in common")
    for name, change in sorted(changes.items(), key=lambda item: item[1]):
        print(f"{change:+7.1%}  {before[name]:.2f} to {now[name]:.2f} × floor  {name}")
    if slips := sum(change > args.most for change in changes.values()):
        raise SystemExit(f"{slips} of {len(changes)} have slipped by more than {args.most:.0%}")


if __name__ == "__main__":
    main()
