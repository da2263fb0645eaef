"""The layers import one way, and the library stays light."""

import ast
import importlib.util
import subprocess
import sys

import pytest

import pacrl_torch

ORDER = (
    "data",
    "features",
    "models",
    "bellman",
    "bounds",
    "io",
    "certificates",
    "losses",
    "estimators",
    "evaluation",
    "selection",
    "domains",
    "experiments",
)
LAYERS = {name: rank for rank, name in enumerate(ORDER)}
EXPERIMENTS_ONLY = {"hydra", "omegaconf", "tensorboard", "matplotlib", "torch.utils.tensorboard"}


def imported(source, package):
    """Every dotted name that the source imports, at any depth of the file."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden(source, package):
    layer = package.split(".")[1]
    for name in imported(source, package):
        top, other, *_ = [*name.split("."), None]
        # A public name, taken from the top package, could come from any layer.
        upward = top == "pacrl_torch" and LAYERS.get(other, LAYERS["experiments"]) > LAYERS[layer]
        heavy = any(f"{name}.".startswith(f"{each}.") for each in EXPERIMENTS_ONLY)
        if upward or (heavy and layer != "experiments"):
            yield name


@pytest.mark.parametrize(
    "source",
    [
        "from ..losses.descent import descend",
        "from .. import bounds",
        "def later():\n    import pacrl_torch.domains.base",
        "from pacrl_torch import evaluate",
        "from torch.utils import tensorboard",
    ],
)
def test_the_check_sees_each_kind_of_import(source):
    assert list(forbidden(source, "pacrl_torch.features"))


def test_no_layer_imports_a_later_one(repository):
    faults = {}
    for path in (repository / "pacrl_torch").glob("*/**/*.py"):
        package = ".".join(path.relative_to(repository).parts[:-1])
        if names := list(forbidden(path.read_text(encoding="utf-8"), package)):
            faults[path.relative_to(repository).as_posix()] = names
    assert not faults


def test_scripts_only_call_the_experiments_layer_or_a_study(repository):
    for path in (repository / "scripts").glob("*.py"):
        names = imported(path.read_text(encoding="utf-8"), "scripts")
        ours = [name for name in names if name.startswith(("pacrl_torch", "studies"))]
        assert ours, path.name
        allowed = ("pacrl_torch.experiments.", "studies.")
        assert all(name.startswith(allowed) for name in ours), path.name


def test_every_public_name_resolves():
    assert {"evaluate", "select", "Transitions"} <= set(pacrl_torch.__all__)
    assert all(getattr(pacrl_torch, name) is not None for name in pacrl_torch.__all__)


def test_the_command_line_loads_no_torch_and_the_library_no_experiment_tools(repository):
    def loaded(code):
        command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
        return set(subprocess.check_output(command, cwd=repository, text=True).split())

    assert not loaded("import pacrl_torch.experiments.app") & {"torch", "numpy", "matplotlib"}
    modules = loaded("from pacrl_torch import *")
    assert "torch" in modules
    assert not modules & (EXPERIMENTS_ONLY | {"gymnasium"})
