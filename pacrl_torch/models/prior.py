"""The Gaussian prior, and the KL divergence from it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.fingerprint import Fingerprint
from ..data.vocabulary import Vocabulary
from ..features.base import FeatureMap
from ..features.constant import WithConstant
from ..features.discrete import StateAction
from ..features.renamed import SAME_NAMES, Renamed
from ..features.timed import TimedFeatures
from .base import (
    Gaussian,
    PrecisionForm,
    finite_copy,
    scaled,
    standard_deviations,
    weight_vector,
)
from .unit_interval import UnitInterval


class GaussianPrior(Gaussian):
    """N(θ0, K) over linear value weights, fixed before the data are seen.

    Args:
        mean: θ0, of shape (d,); usually the weights of a related task.
        std: σ0, a number or shape (d,), for a diagonal K.
        covariance: K, a positive definite (d, d) matrix, in place of ``std``.
        features: the feature map that the weights belong to, if it should travel with them. It is
            no submodule: ``parameters``, ``state_dict`` and ``to`` leave it alone.
        vocabulary, action_vocabulary: the names of the states and actions, if they had any.
        probe: a few observations, on which a saved file records the outputs of a callable.
        fingerprints: of the data that the prior was fitted to, which it cannot help to certify.
            `Result.as_prior` fills in these four.

    >>> GaussianPrior([1.0, 2.0], std=0.5).variance().tolist()
    [0.25, 0.25]
    """

    features: Any
    centre: Tensor
    root: Tensor
    precision_diagonal: Tensor

    def __init__(
        self,
        mean: Any,
        *,
        std: Any = None,
        covariance: Any = None,
        features: Any = None,
        vocabulary: Vocabulary | None = None,
        action_vocabulary: Vocabulary | None = None,
        probe: Tensor | None = None,
        fingerprints: Sequence[Fingerprint] = (),
    ) -> None:
        super().__init__()
        if (std is None) == (covariance is None):
            raise ValueError("Give the prior's spread as exactly one of std= and covariance=.")
        centre = weight_vector("mean", mean)
        size = len(centre)
        if isinstance(features, FeatureMap) and features.size != size:
            raise ValueError(
                f"mean has {size} weights but there are {features.size} features; pass the "
                "features that the weights were fitted on."
            )
        if covariance is None:
            root = standard_deviations("std", std, size).expand(size).contiguous()
            precision_diagonal = root**-2
        else:
            root = _cholesky(covariance, size)
            precision_diagonal = torch.cholesky_inverse(root).diagonal().clone()
        self.register_buffer("centre", centre)
        self.register_buffer("root", root.to(centre.device))
        self.register_buffer("precision_diagonal", precision_diagonal.to(centre.device))
        object.__setattr__(self, "features", features)
        self.vocabulary, self.fingerprints = vocabulary, tuple(fingerprints)
        self.action_vocabulary, self.probe = action_vocabulary, probe

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments that rebuild this prior."""
        spread = {"std": self.root} if self.is_diagonal else {"covariance": self.covariance()}
        carried = ("features", "vocabulary", "action_vocabulary", "probe", "fingerprints")
        return {"mean": self.mean, **spread, **{name: vars(self)[name] for name in carried}}

    @property
    def mean(self) -> Tensor:
        return self.centre

    @property
    def is_diagonal(self) -> bool:
        """Whether the prior was given by ``std``."""
        return self.root.ndim == 1

    def scale(self) -> Tensor:
        return self.root

    def narrowed(self, factor: Tensor | float) -> "GaussianPrior":
        """A copy whose standard deviations are ``factor`` times these: (d,) only if diagonal."""
        other = copy_prior(self)
        other.root, other.precision_diagonal = (
            self.root * factor,
            self.precision_diagonal / factor**2,
        )
        return other

    def require_size(self, features: int) -> None:
        """Refuse a number of features that is not this prior's."""
        if self.size != features:
            raise ValueError(
                f"The prior has {self.size} weights but there are {features} features. Pass the "
                "features that the prior was built for."
            )

    def log_volume(self) -> Tensor:
        return (self.root if self.is_diagonal else self.root.diagonal()).log().sum()

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹·columns, where K = LLᵀ, for (d,) or (d, k) columns."""
        if self.is_diagonal:
            return scaled(1 / self.root, columns)
        matrix = columns.reshape(self.size, -1)
        return torch.linalg.solve_triangular(self.root, matrix, upper=False).reshape(columns.shape)

    def divergence(self, other: Gaussian) -> Tensor:
        """KL(other ‖ this prior)."""
        mean, scale = other.mean.to(self.mean), other.scale().to(self.mean)
        if len(mean) != self.size:
            raise ValueError(
                f"The posterior has {len(mean)} weights and the prior {self.size}; build the "
                "posterior from this prior."
            )
        if scale.ndim == 1:
            spread = scale.square() @ self.precision_diagonal
        else:
            spread = self.whiten(scale).square().sum()
        distance = self.whiten(mean - self.mean).square().sum()
        volumes = self.log_volume() - other.log_volume()
        return ((spread - self.size + distance) / 2 + volumes).clamp_min(0)

    def extra_repr(self) -> str:
        return f"size={self.size}, covariance={'diagonal' if self.is_diagonal else 'full'}"


class Posterior(Gaussian):
    """A trainable Gaussian that knows its prior. Every loss accepts every subclass.

    Attributes:
        trust: its λ, if it has one.
    """

    trust: UnitInterval | None

    def __init__(self, prior: GaussianPrior) -> None:
        super().__init__()
        self.prior = copy_prior(prior)
        self.register_module("trust", None)

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), in nats."""
        return self.prior.divergence(self)

    def start_at(self, target: PrecisionForm) -> bool:
        """Move toward the member with the least KL from ``target``. True if a formula gives it."""
        return False


def copy_prior(prior: GaussianPrior) -> GaussianPrior:
    """A copy to hold as a submodule, so that ``to`` and ``load_state_dict`` spare the original."""
    if not isinstance(prior, GaussianPrior):
        raise ValueError(
            f"prior is a {type(prior).__name__}; wrap weights as GaussianPrior(mean, std=...)."
        )
    other = copy.copy(prior)
    nn.Module.__init__(other)  # which gives it buffers and hooks of its own
    for name, buffer in prior.named_buffers(remove_duplicate=False):
        other.register_buffer(name, buffer.clone())
    return other


def as_prior(gaussian: Gaussian, *, features: Any = None) -> GaussianPrior:
    """A posterior as it stands, as the prior of a later stage. A prior is returned as it is."""
    if isinstance(gaussian, GaussianPrior) or not isinstance(gaussian, Gaussian):
        return gaussian
    if features is None and isinstance(gaussian, Posterior):
        features = gaussian.prior.features
    scale = gaussian.scale().detach().double()
    if scale.ndim == 1:
        return GaussianPrior(gaussian.mean, std=scale.clamp(min=1e-100), features=features)
    covariance = scale @ scale.T
    covariance = covariance + (1e-12 * covariance.diagonal()).diag()
    return GaussianPrior(gaussian.mean, covariance=covariance, features=features)


def prior_for(features: FeatureMap, prior: GaussianPrior) -> GaussianPrior:
    """A copy with one weight for each feature.

    A prior that knows no steps serves at every step, and one without an intercept expects it at 0.
    """
    prior = copy_prior(prior)
    inner = features.features if isinstance(features, StateAction) else features
    if isinstance(inner, TimedFeatures) and prior.size * len(inner.knots) == features.size:
        mean, variance = (
            part.view(-1, 1, inner.features.size).repeat(1, len(inner.knots), 1).flatten()
            for part in (prior.mean, prior.variance())
        )
        return GaussianPrior(mean, std=variance.sqrt(), fingerprints=prior.fingerprints)
    if isinstance(features, WithConstant) and prior.size != features.size:
        prior.require_size(features.size - 1)
        variance, mean = prior.variance().mean()[None], torch.nn.functional.pad(prior.mean, (0, 1))
        if prior.is_diagonal:
            return GaussianPrior(mean, std=torch.cat([prior.variance(), variance]).sqrt())
        return GaussianPrior(mean, covariance=torch.block_diag(prior.covariance(), variance))
    prior.require_size(features.size)
    return prior


def by_name(features: Any, priors: Sequence[GaussianPrior], given: Vocabulary | None) -> Any:
    """The priors' features, made to read data that codes its named states as ``given`` says.

    A file that lacks a state numbers the later ones differently.
    """
    known = {_coding(prior) for prior in priors if isinstance(prior, GaussianPrior)}
    if given is None or known <= {None}:
        return features
    if isinstance(features, StateAction):
        return StateAction(by_name(features.features, priors, given), features.actions)
    if isinstance(features, TimedFeatures):
        inner = by_name(features.features, priors, given)
        return TimedFeatures(inner, features.clock, features.knots)
    plain = features.features if isinstance(features, Renamed) else features
    if known <= {None, given}:
        return plain
    coding = known.pop()
    if known or coding is None or not isinstance(plain, FeatureMap):
        raise ValueError(f"A prior and the data code their text states differently. {SAME_NAMES}")
    return Renamed(plain, coding, given)


def _coding(prior: GaussianPrior) -> Vocabulary | None:
    """The coding that the prior's weights follow."""
    features = prior.features
    while isinstance(features, StateAction | TimedFeatures):
        features = features.features
    return features.known if isinstance(features, Renamed) else prior.vocabulary


def _cholesky(covariance: Any, size: int) -> Tensor:
    matrix = finite_copy("covariance", covariance)
    if matrix.shape != (size, size):
        raise ValueError(
            f"covariance has shape {tuple(matrix.shape)}; a mean of {size} weights needs "
            f"({size}, {size}). For a diagonal, pass std= instead."
        )
    if (matrix - matrix.T).abs().max() > 1e-5 * matrix.abs().max():
        raise ValueError("covariance is not symmetric; pass K itself, not a factor of it.")
    root, failed = torch.linalg.cholesky_ex((matrix + matrix.T) / 2)
    if failed:
        raise ValueError(
            "covariance is not positive definite; add a small multiple of the identity."
        )
    return root.contiguous()
