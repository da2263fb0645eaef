"""The ``pacrl-train`` command. It answers a bare ``--help`` without loading Hydra or torch."""

import io
import os
import re
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_IN_QUOTES = "'[^']*'|\"[^\"]*\""

USAGE = """\
usage: pacrl-train [GROUP=OPTION ...] [KEY=VALUE ...]

Fit a value function to logged transitions and certify its error, compare a new policy with the
logger, or select a Q-function.

examples:
  pacrl-train domain=epilepsy
  pacrl-train domain=mountain_car domain.sample.trajectories=500 bound=theorem3 seed=1
  pacrl-train domain=logs domain.path=FILE domain.gamma=0.9 'domain.reward_range=[0,1]'
  pacrl-train task=compare domain=logs domain.path=FILE domain.gamma=0.9 task.policy=TABLE.csv
  pacrl-train task=select domain=mountain_car
  pacrl-train sweep=joblib seed=0,1,2,3

groups:
{groups}

keys:
  seed, delta, device and those of the chosen options. Add --cfg job to a command to print them
  all, and --hydra-help for Hydra's own flags."""


def main() -> None:
    """Run the command that ``sys.argv`` holds."""
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(USAGE.format(groups="\n".join(_groups())))
        return
    if sys.version_info >= (3, 14):
        raise SystemExit("error: Hydra 1.3 fails on Python 3.14; run this command on 3.11 to 3.13")
    # Without its launcher Hydra would complain about the commas instead.
    if {"sweep=joblib", "sweep=slurm"} & set(sys.argv) and not find_spec("hydra_plugins"):
        raise SystemExit('error: sweeps need their launchers; in a clone, pip install ".[sweep]"')
    # On a busy machine, OpenMP threads that spin while they wait make a run twice as slow.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from pacrl_torch.experiments.app import train

    # As under `python -m`, a module that an option names may lie in the current folder.
    if (folder := str(Path.cwd())) not in sys.path and not sys.flags.safe_path:
        sys.path.insert(0, folder)
    escape_unprintable()
    sys.argv[1:] = map(quoted, sys.argv[1:])
    train()


def escape_unprintable() -> None:
    """Let a console that lacks a character, as cp1252 lacks γ, print its escape instead."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def quoted(argument: str) -> str:
    """Quote the values of an override that Hydra's grammar refuses, and expand their ``~``."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import Quote, QuotedString
    from hydra.errors import OverrideParseException

    def parses(override: str) -> bool:
        try:
            OverridesParser.create().parse_overrides([override])
        except OverrideParseException:
            return False
        return True

    def quote(found: re.Match[str]) -> str:
        text = found[0].strip()
        if not text or parses(f"key={text}"):
            return found[0]
        return QuotedString(os.path.expanduser(text), Quote.single).with_quotes()  # noqa: PTH111

    key, equals, value = argument.partition("=")
    if not equals or key.startswith("-") or parses(argument):
        return argument
    # Commas separate a sweep's values. In a list or a mapping, so do its own marks.
    marks = {"[": r",\[\]", "{": r",\[\]{}:"}.get(value[:1], ",")
    return f"{key}={re.sub(rf' *(?:{_IN_QUOTES})|[^{marks}]+', quote, value)}"


def _groups() -> list[str]:
    lines = []
    for group in sorted(CONFIG_DIRECTORY.iterdir()):
        if options := ", ".join(sorted(path.stem for path in group.glob("*.yaml"))):
            label = f"  {group.name}:".ljust(14)
            lines += textwrap.wrap(options, 98, initial_indent=label, subsequent_indent=" " * 14)
    return lines
