"""fusel-distill's --config, the run.toml of a run, and --check."""

import tomllib
from pathlib import Path

import pytest
import torch
from conftest import TRAIN, distill, log, refused, run, snapshot, weights
from models import save_chat_model

pytestmark = pytest.mark.usefixtures("token_file")
ODD = "a #b \"c\" 'd' \\ é\x7f\n= [e"


def config_of(folder):
    return tomllib.loads(Path(folder, "run.toml").read_text())


def test_a_file_stands_for_flags_and_the_command_line_comes_first():
    distill(f"{TRAIN} --steps 3 --lr 0.02 --freeze embed_tokens norm --recompute --out flags")
    Path("tokens").rename('a #"b"')
    Path("job.toml").write_text(
        """\ufefftokens = 'a #"b"'  # a comment\r
        vocab_size = 50
        layers = 1
        width = 16
        seq-len = 16
        batch = 4
        epochs = 9
        lr = 1
        freeze = [
          "embed_tokens",
          "norm",
        ]
        recompute = true
        deterministic = false
        out = "file"
        """
    )
    distill("train --lr 2e-2 --config job.toml --steps 3")
    assert weights("file") == weights("flags") and log("file", "all_tokens") == [4 * 16] * 3
    assert config_of("file")["recompute"] and not config_of("file")["deterministic"]


def test_a_run_writes_the_file_that_repeats_it():
    torch.manual_seed(0)
    save_chat_model(ODD, "llama", num_hidden_layers=4)
    flags = f"--tokens tokens --seq-len 16 --size 0.6 --steps 4 --lr 0.003 --seed {2**64 - 1}"
    distill(f"train {flags} --out first --teacher", ODD)
    assert config_of("first")["teacher"] == str(Path(ODD).resolve())
    distill("train --config first/run.toml --out second")
    assert weights("second") == weights("first")
    assert config_of("second") == config_of("first")


def test_the_file_follows_the_run_unless_it_is_edited():
    distill(f"{TRAIN} --epochs 0.05 --out run")
    begun = config_of("run")
    distill("train --resume --out run --steps 6 --batch 2")
    del begun["epochs"]
    assert config_of("run") == begun | {"steps": 6}
    distill(f"{TRAIN} --steps 2 --lr 0.5 --out run --overwrite")
    assert config_of("run")["lr"] == 0.5

    mine = Path("run/run.toml").read_text().replace("steps = 2", "steps = 3")
    Path("run/run.toml").write_text(mine)
    said = distill("train --config run/run.toml --out run --resume", stderr=True)
    assert "run.toml is not as fusel wrote it" in said
    assert Path("run/run.toml").read_text() == mine and log("run", "step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nrate = 1", 'line 2: train has no key "rate"'),
        ("rate = false", 'line 1: train has no key "rate"'),
        ("[train]\nlr = 1", 'line 1: train has no key "train"'),
        ('config = "job.toml"', 'line 1: train has no key "config"'),
        ("seq_len = 8\nseq-len = 8", 'line 1: "seq_len" is given twice'),
        ("lr = true", 'line 1: "lr" takes a string or a number'),
        ('resume = "no"', 'line 1: "resume" takes true or false'),
        ("\n\nout = run", "line 3: "),
    ],
)
def test_a_mistake_in_the_file_is_named(text, cause):
    Path("job.toml").write_text(text)
    assert f"job.toml: {cause}" in refused(f"{TRAIN} --out run --config job.toml")


def test_a_files_values_meet_the_checks_of_flags():
    assert "absent: No such file" in refused(f"{TRAIN} --out run --config absent")
    assert ".: Is a directory" in refused(f"{TRAIN} --out run --config .")
    for text, status, cause in (
        ("steps = 0", 105, "--steps"),
        ("steps = 1\nepochs = 1", 108, "excludes"),
    ):
        Path("job.toml").write_text(text)
        flags = [*TRAIN.split(), "--out=run", "--config=job.toml"]
        assert cause in run("fusel-distill", *flags, status=status)


def test_check_names_the_student_and_writes_nothing():
    before = snapshot()
    assert "student: 1 layers of width 16" in distill(f"{TRAIN} --check --out run")
    assert snapshot() == before
    assert "--teacher-layers needs" in refused(f"{TRAIN} --check --teacher-layers 1 --out run")
