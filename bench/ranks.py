"""Measures what each rank of fusel-distill sends and holds, with all the ranks on one machine.

They are made to talk over loopback, whose counter then has their bytes, so keep it quiet. Ranks
that share a GPU or a core say nothing of speed: only the times of one rank can be compared.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from results import read_lines
from step_workloads import WORKLOADS

MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp "
    "--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -n"
)
# NCCL lets ranks share a GPU if they seem to be on different hosts.
OWN_HOST = ["sh", "-c", 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$0" "$@"']
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
WARM_UPS = 2


def run(command: list[str], folder: str, steps: int) -> tuple[int, float, int]:
    """The bytes that the whole run sent, a step's seconds, and the peak bytes of rank 0."""
    counter = Path("/sys/class/net/lo/statistics/tx_bytes")
    before = int(counter.read_text())
    command = [*command, "--steps", str(steps), "--out", "run", "--overwrite"]
    done = subprocess.run(command, cwd=folder, env=os.environ | LOOPBACK, capture_output=True)
    if done.returncode != 0:
        raise SystemExit(done.stderr.decode())
    log = read_lines(Path(folder, "run/log.jsonl"))
    ends = [record["seconds"] for record in log[WARM_UPS - 1 :]]
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    return int(counter.read_text()) - before, seconds, log[-1]["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default="build/release/bin/fusel-distill")
    parser.add_argument("--workload", choices=WORKLOADS, default="smollm2-135m")
    parser.add_argument("--ranks", type=int, nargs="+", default=[0, 1, 2, 4], help="0: no mpirun")
    parser.add_argument("--batch", default="1")
    parser.add_argument("--seq-len", default="16", help="a short one leaves out the activations")
    parser.add_argument("--accumulate", default="1")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    train = [str(args.program.resolve()), "train", "--student", "student.json", "--dtype", "bf16"]
    train += ["--tokens", "tokens", "--token-bits", "32", "--seq-len", args.seq_len]
    train += ["--batch", args.batch, "--accumulate", args.accumulate]

    with tempfile.TemporaryDirectory() as folder:
        student = WORKLOADS[args.workload].student
        student.to_json_file(f"{folder}/student.json")
        torch.randint(student.vocab_size, (1 << 20,)).int().numpy().tofile(f"{folder}/tokens")
        for ranks in args.ranks:
            command = [*MPIRUN.split(), str(ranks), *OWN_HOST, *train] if ranks else train
            # The difference of two runs leaves out the start and the checkpoint.
            short, _, _ = run(command, folder, WARM_UPS + 1)
            long, seconds, peak = run(command, folder, WARM_UPS + 1 + args.steps)
            sent = (long - short) / args.steps / max(ranks, 1)
            print(
                f"{ranks} ranks: each sends {sent / 2**20:.0f} MiB a step; rank 0 holds at most "
                f"{peak / 2**20:.0f} MiB; a step takes {1000 * seconds:.1f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
