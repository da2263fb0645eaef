"""From the config's domain, features and prior groups to the inputs of a fit."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from pacrl_torch.certificates.result import load_prior
from pacrl_torch.data.source import TransitionStream
from pacrl_torch.data.transitions import Transitions
from pacrl_torch.domains.base import Domain
from pacrl_torch.domains.logs import Declared
from pacrl_torch.domains.priors import source_prior
from pacrl_torch.experiments.config import build, check_values, plain
from pacrl_torch.features.base import FeatureMap
from pacrl_torch.features.network import untrained
from pacrl_torch.models.prior import GaussianPrior


@dataclass(frozen=True)
class RunInputs:
    """One run's inputs.

    Attributes:
        domain: a simulator, or any object with the same declarations and ``load(seed=...)``.
        features: None leaves the choice to ``evaluate``.
        priors: none, one or several.
    """

    domain: Any
    data: Transitions | TransitionStream
    features: FeatureMap | None
    priors: list[GaussianPrior]


def declarations(domain: Any) -> dict[str, Any]:
    """What a domain declares, as keywords of ``evaluate`` and of the losses."""
    names = ("gamma", "reward_range", "return_range", "stationary")
    horizon = domain.finite_horizon if isinstance(domain, Declared) else None
    return {name: getattr(domain, name) for name in names} | {"finite_horizon": horizon}


def load_problem(config: DictConfig) -> RunInputs:
    """Build the domain, features and priors, and only then draw or read the data."""
    domain = build_domain(config)
    features = build_features(config, domain)
    paths = _as_list(plain(config, "prior").get("path"))
    priors = [load_prior(path) for path in paths]
    if priors and priors[0].features is not None and config.features.get("defer_to_prior"):
        features = priors[0].features
    priors += build(config, "prior", domain, features, omit=("path", "structure"), seed=config.seed)
    # A saved prior may come from a run with this very seed, and must not meet its own sample.
    offset = sum(zlib.crc32(path.read_bytes()) for path in paths)
    return RunInputs(domain, load_data(config, domain, seed=config.seed + offset), features, priors)


def build_domain(config: DictConfig) -> Any:
    """The object that ``config.domain`` describes."""
    return build(config, "domain", omit=("sample",))


def build_features(config: DictConfig, domain: Any) -> FeatureMap | None:
    """The map that ``config.features`` describes. None leaves the choice to the library."""
    return build(config, "features", domain, omit=("defer_to_prior",))


def load_data(
    config: DictConfig, domain: Any, *, seed: int | None = None
) -> Transitions | TransitionStream:
    """Sample a simulator as ``domain.sample`` says, or let any other domain load its data."""
    seed = config.seed if seed is None else seed
    if not isinstance(domain, Domain):
        return domain.load(seed=seed)
    sizes = plain(config, "domain.sample")
    check_values(domain.sample, sizes, prefix="domain.sample.")
    return domain.sample(**sizes, seed=seed)


def source_priors(
    domain: Any, features: FeatureMap | None, *, source: bool | None, std: float, seed: int
) -> list[GaussianPrior]:
    """The prior learnt on the domain's source task. ``source=None`` takes it where there is one."""
    features = None if untrained(features) else features
    if source is not False and isinstance(domain, Domain) and features is not None:
        return [source_prior(domain, features, std=std, seed=seed)]
    if source:
        raise ValueError(
            "a prior from the source task needs a simulator and fixed features; "
            "use prior=none, or prior=file prior.path=FILE"
        )
    return []


def _as_list(path: Any) -> list[Path]:
    if path is None:
        return []
    return [Path(str(each)).expanduser() for each in (path if isinstance(path, list) else [path])]
