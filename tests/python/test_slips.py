import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, read_json

RECORDED = ROOT / "bench/h200.json"


@pytest.mark.parametrize(("growth", "status"), [(0.8, 0), (1.04, 0), (1.06, 1)])
def test_a_slip_from_the_recorded_run_is_seen(growth, status):
    run = read_json(RECORDED)
    changed = run["benchmarks"][3]
    changed["ratio"] *= growth
    Path("new.json").write_text(json.dumps(run))
    command = [sys.executable, "-B", ROOT / "bench/slips.py", RECORDED, "new.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.endswith(changed["name"]))
    assert line.split()[0] == f"{growth - 1:+.1%}"
