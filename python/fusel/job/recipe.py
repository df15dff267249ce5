"""The flags of `fusel run`, from the command line or from TOML, and the stage that gets each."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .programs import flags_of

HELP = """\
usage: fusel run --teacher MODEL --data SOURCE --out DIR [FLAGS]

Fetches the teacher, lets it answer the prompts that have no answer, prunes it, trains the result,
and saves that with a model card. Repeat the command to go on after a stop.

  --teacher MODEL    a folder, or a name on the Hugging Face hub
  --data SOURCE      as in fusel-prepare; repeat it for a mixture
  --out DIR          gets the student and its card
  --size F           the share of the layers' weights that the student keeps (default: 0.5)
  --student MODEL    start from this model or config.json, and not from the teacher
  --work DIR         gets the working files (default: --out, with .work added)
  --launcher WORDS   starts the ranks, as in "mpirun --bind-to none -n 8"
  --report-to NAME   sends the log to tensorboard or wandb
  --config FILE      takes flags from TOML; each run writes its own to run.toml in --work

Any flag of fusel-prepare, or of fusel-distill's generate, prune and train, passes through. One that
several have goes to train, unless it is for all, as --device is. --generate.temperature 0.8 names
the stage."""

STAGES = ("prepare", "generate", "prune", "train")
OWN = {"teacher", "student", "out", "work", "launcher", "report-to"}
#: The job names these files itself.
TAKEN = {"model", "save-model", "text", "held-out", "show", "tokens", "token-bits", "cache"}
TAKEN |= {"eval-tokens", "eval-cache", "resume", "config", "help", "check", "unanswered"}
FOR_ALL = {"device", "dtype", "teacher-dtype", "seed", "timeout", "skip-bad", "overwrite"}
FOR_ALL |= {"allow-tokenizer-mismatch"}
#: train has these only for its on-policy steps.
OF_SAMPLING = {"max-new-tokens", "top-p"}
SIZES = ("size", "layers", "ffn", "heads", "width")

#: A flag's name, and its values. A switch has none.
Flags = dict[str, list[str]]


def is_of_source(name: str) -> bool:
    return name in ("data", "weight", "split", "subset") or name.endswith("-column")


def words_of(flags: Flags) -> list[str]:
    """With `=`, a value is never taken for a flag."""
    words = [[f"--{name}={x}" for x in values] or [f"--{name}"] for name, values in flags.items()]
    return [word for each in words for word in each]


@dataclass
class Recipe:
    flags: Flags = field(default_factory=dict)
    sources: list[Flags] = field(default_factory=list)

    def add(self, name: str, values: list[str]) -> None:
        if name == "data":
            self.sources += [{name: [value]} for value in values]
        else:
            flags = self.sources[-1] if self.sources and is_of_source(name) else self.flags
            flags.setdefault(name, []).extend(values)

    def value(self, name: str) -> str | None:
        values = self.flags.get(name)
        if values is not None and (len(values) != 1 or not values[0]):
            raise SystemExit(f"fusel run: --{name} takes one value")
        return values[0] if values else None

    def needed(self, name: str) -> str:
        if (value := self.value(name)) is None:
            raise SystemExit(f"fusel run needs --{name}")
        return value

    def stages_of(self, name: str) -> list[str]:
        stage, _, plain = name.rpartition(".")
        if plain in TAKEN | OWN or (stage and is_of_source(plain)):
            return []
        having = [each for each in STAGES if stage in ("", each) and plain in flags_of(each)]
        if stage or plain in FOR_ALL or plain in SIZES:
            return having
        if plain in OF_SAMPLING:
            return having if "on-policy" in self.flags else having[:1]
        return having[-1:]

    def check(self) -> None:
        for name in [*self.flags, *(name for source in self.sources for name in source)]:
            if name not in OWN and not self.stages_of(name):
                raise SystemExit(f"fusel run: there is no flag or key {name!r:.60}")

    def flags_for(self, stage: str) -> Flags:
        """A flag that names its stage comes before a plain one."""
        names = sorted(self.flags, key=lambda name: "." in name)
        names = [name for name in names if stage in self.stages_of(name) and not is_of_source(name)]
        return {name.rpartition(".")[2]: self.flags[name] for name in names}

    def data_words(self) -> list[str]:
        """Each source gets the common flags itself, as they are not for the teacher's answers."""
        common = {name: values for name, values in self.flags.items() if is_of_source(name)}
        each = [words_of({"data": source["data"]} | common | source) for source in self.sources]
        return [word for words in each for word in words]

    def to_toml(self) -> str:
        import tomli_w

        def table_of(flags: Flags) -> dict[str, Any]:
            table: dict[str, Any] = {}
            for name, values in flags.items():
                stage, _, plain = name.rpartition(".")
                place = table.setdefault(stage, {}) if stage else table
                place[plain] = values[0] if len(values) == 1 else values or True
            return table

        kept = {name: values for name, values in self.flags.items() if name != "overwrite"}
        return str(tomli_w.dumps(table_of(kept) | {"source": [*map(table_of, self.sources)]}))


def from_words(words: list[str]) -> Recipe:
    pairs: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            pairs.append((name, [value] if has_value else []))
        elif pairs:
            pairs[-1][1].append(word)
        else:
            raise SystemExit(f"fusel run: {word!r:.60} is no flag")
    recipe = Recipe()
    for name, values in pairs:
        recipe.add(name, values)
    return recipe


def from_toml(path: Path) -> Recipe:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise SystemExit(f"{path}: {error}") from None

    unset = Recipe()

    def flags_in(table: dict[str, Any], prefix: str = "") -> Flags:
        flags: Flags = {}
        for key, value in table.items():
            if isinstance(value, dict):
                flags |= flags_in(value, f"{prefix}{key}.")
            elif value is False:
                unset.add(prefix + key.replace("_", "-"), [])
            else:
                values = value if isinstance(value, list) else [] if value is True else [value]
                flags[prefix + key.replace("_", "-")] = [*map(str, values)]
        return flags

    sources = table.pop("source", [])
    if not isinstance(sources, list) or not all(
        isinstance(x, dict) and "data" in x for x in sources
    ):
        raise SystemExit(f"{path}: each [[source]] must be a table with the key data")
    flags = flags_in(table)
    named = [{"data": [value]} for value in flags.pop("data", [])]
    recipe = Recipe(flags, named + [*map(flags_in, sources)])
    unset.check()
    return recipe


def read_recipe(words: list[str]) -> Recipe:
    """The command line comes before --config."""
    recipe = from_words(words)
    if config := recipe.value("config"):
        stored = from_toml(Path(config))
        del recipe.flags["config"]
        recipe = Recipe(stored.flags | recipe.flags, recipe.sources or stored.sources)
    recipe.check()
    if not recipe.sources:
        raise SystemExit("fusel run needs --data")
    return recipe
