from fractions import Fraction
from pathlib import Path
from typing import Literal

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.utils import get_object
from omegaconf import OmegaConf

from pacrl_torch.experiments.cli import CONFIG_DIRECTORY, quoted
from pacrl_torch.experiments.config import build, check_values
from pacrl_torch.experiments.directory import flatten

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in CONFIG_DIRECTORY.glob("*/*.yaml"))


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_names_real_code(option):
    overrides = ["task=select", option] if option.startswith("regressor=") else [option]
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = compose("config", overrides)
    entries = flatten(OmegaConf.to_container(config))
    targets = [value for key, value in entries.items() if key.endswith("_target_")]
    targets = [target for target in targets if not target.startswith("sklearn.")]  # optional
    assert len(targets) >= 6
    assert all(callable(get_object(target)) for target in targets)


def example(
    *,
    count: int = 1,
    rate: "float | None" = None,
    kind: Literal["a", "b"] = "a",
    pair: tuple[float, float] = (0, 1),
    names: list[str] | None = None,
    path: Path | None = None,
    scale: float | Fraction = 1,
    free=None,
):
    return count, rate


@pytest.mark.parametrize(
    "values",
    [
        {"rate": 1},
        {"rate": None},
        {"pair": [0, 0.5]},
        {"names": []},
        {"path": "a"},
        {"free": {}},
        {"kind": "b"},
        {"scale": [1, 2]},
        {"scale": Fraction(1, 2)},
        {"free": [Path()]},
        {"free": None},
    ],
)
def test_fitting_values_pass(values):
    assert check_values(example, values, prefix="") is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count": 1.5}, "x.count must be a whole number, not 1.5"),
        ({"count": True}, "x.count must be a whole number"),
        ({"rate": "fast"}, "x.rate must be a number or null, not 'fast'"),
        ({"kind": "c"}, "one of a, b"),
        ({"count": "3"}, "x.count must be a whole number, not '3'"),
        ({"count": None}, "x.count must be a whole number"),
        ({"count": [1]}, "x.count must be a whole number"),
        ({"pair": [0, "high"]}, r"a list \[a number, ...\]"),
        ({"pair": {"low": 0}}, r"a list \[a number, ...\]"),
        ({"path": {"a": 1}}, "a path or null"),
        ({"scale": "wide"}, "x.scale must be a number or a Fraction"),
        ({"names": "a"}, r"a list \[text, ...\]"),
        ({"cuont": 1}, "x.cuont is no option"),
    ],
)
def test_a_wrong_value_is_named_by_its_key(values, message):
    with pytest.raises(ValueError, match=message):
        check_values(example, values, prefix="x.")


def test_build_resolves_interpolations_and_omits_reserved_entries():
    node = {"_target_": "fractions.Fraction", "denominator": "${four}", "sample": {"size": 1}}
    config = OmegaConf.create({"four": 4, "node": node})
    assert build(config, "node", 3, omit=("sample",)) == 0.75
    with pytest.raises(ValueError, match="four must hold several keys"):
        build(config, "four")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("données/é.csv", "données/é.csv"),
        ("R&D/l'été (1).csv", "R&D/l'été (1).csv"),
        ("C:\\Users\\JOHN~1\\", "C:\\Users\\JOHN~1\\"),
        ("~/a=b.csv", str(Path.home() / "a=b.csv")),
        ("[é.csv, 'a,b', 3]", ["é.csv", "a,b", 3]),
        ("{rewards:récompense,obs:[âge,b]}", {"rewards": "récompense", "obs": ["âge", "b"]}),
        ("[0,1.5]", [0, 1.5]),
    ],
)
def test_values_reach_hydra_as_they_were_typed(text, value):
    (override,) = OverridesParser.create().parse_overrides([quoted(f"key={text}")])
    assert override.value() == value
