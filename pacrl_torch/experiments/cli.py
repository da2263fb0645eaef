"""The ``pacrl-train`` command. It answers a bare ``--help`` without loading Hydra or torch."""

import os
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

USAGE = """\
usage: pacrl-train [GROUP=OPTION ...] [KEY=VALUE ...]

Fit a value function to logged transitions and certify its error, or select a Q-function.

examples:
  pacrl-train domain=epilepsy
  pacrl-train domain=mountain_car domain.sample.trajectories=500 bound=theorem3 seed=1
  pacrl-train domain=logs domain.path=FILE domain.gamma=0.9 'domain.reward_range=[0,1]'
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
    # Without its launcher Hydra would complain about the commas instead.
    if {"sweep=joblib", "sweep=slurm"} & set(sys.argv) and not find_spec("hydra_plugins"):
        raise SystemExit('error: sweeps need their launchers; in a clone, pip install ".[sweep]"')
    # On a busy machine, OpenMP threads that spin while they wait make a run twice as slow.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from pacrl_torch.experiments.app import train

    train()


def _groups() -> list[str]:
    lines = []
    for group in sorted(CONFIG_DIRECTORY.iterdir()):
        if options := ", ".join(sorted(path.stem for path in group.glob("*.yaml"))):
            label = f"  {group.name}:".ljust(14)
            lines += textwrap.wrap(options, 98, initial_indent=label, subsequent_indent=" " * 14)
    return lines
