"""Whether the data that is to be certified also made a prior, a function or features."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor, nn

from ..bounds.evidence import DECISIVE, pooled, spike, too_equal
from ..data.fingerprint import Fingerprint, align, distinct
from ..models.prior import GaussianPrior
from .result import Consulted, Result

_TRAINED_ON: WeakKeyDictionary[nn.Module, tuple[Fingerprint, ...]] = WeakKeyDictionary()
# A copy or a checkpoint of a network is known by the sum of its last layer's weights.
_FIRST_SUMS: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()
_TRAINED_SUMS: dict[float, tuple[Fingerprint, ...]] = {}


def note_training(
    posteriors: Iterable[nn.Module], networks: Iterable[nn.Module], fingerprint: Fingerprint
) -> None:
    """Remember, while this process lasts, that gradients from these data reached the modules."""
    layers = _trainable_parts(networks)
    for module in (*_trainable_parts(posteriors), *layers):
        if fingerprint not in (known := _TRAINED_ON.get(module, ())):
            _TRAINED_ON[module] = (*known, fingerprint)
    for layer in layers[-1:]:
        weights = next(layer.parameters(recurse=False))
        if layer not in _FIRST_SUMS:
            first = _FIRST_SUMS[layer] = _sum(weights)
            finalize(layer, _note_sum, weights, first, _TRAINED_ON[layer]).atexit = False
        _note_sum(weights, _FIRST_SUMS[layer], _TRAINED_ON[layer])


def fingerprints_of(results: Iterable[Result], *things: object) -> tuple[Fingerprint, ...]:
    """Of the data that made ``results``, and any priors, posteriors or networks in ``things``."""
    found = [fingerprint for result in results for fingerprint in result.fingerprints]
    for layer, first in list(_FIRST_SUMS.items()):  # each has stepped since it was last noted
        _note_sum(next(layer.parameters(recurse=False)), first, _TRAINED_ON[layer])
    things = (*things, *results.modules) if isinstance(results, Consulted) else things
    for part in (m for thing in things if isinstance(thing, nn.Module) for m in thing.modules()):
        found += part.fingerprints if isinstance(part, GaussianPrior) else _TRAINED_ON.get(part, ())
        for weights in islice(part.parameters(recurse=False), bool(_TRAINED_SUMS)):
            found += _TRAINED_SUMS.get(_sum(weights), ())
    return distinct(found)


def _trainable_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    parts = (part for module in modules for part in module.modules())
    return [part for part in parts if any(p.requires_grad for p in part.parameters(recurse=False))]


def _sum(weights: Tensor) -> float:
    return float(weights.detach().sum(dtype=torch.float64))


def _note_sum(weights: Tensor, first: float, fingerprints: tuple[Fingerprint, ...]) -> None:
    if (total := _sum(weights)) != first:
        _TRAINED_SUMS[total] = distinct((*_TRAINED_SUMS.get(total, ()), *fingerprints))


def used_before(fresh: Fingerprint, used: Sequence[Fingerprint]) -> str | None:
    """The reason for withholding a certificate from data that `overlaps` the used data."""
    if not overlaps(fresh, used):
        return None
    return (
        "the prior, function, features or policy came from these same data, from a part of them or "
        "from a simulation with the same seed. Certify on other data: pacrl.split(data) gives two "
        "independent halves, and evaluate without that prior needs no split"
    )


def overlaps(fresh: Fingerprint, used: Sequence[Fingerprint]) -> bool:
    """Whether ``fresh`` shares more with any of ``used`` than independent samples would."""
    return any(_evidence(fresh, old) > DECISIVE + math.log(len(used)) for old in used)


def _evidence(first: Fingerprint, second: Fingerprint) -> float:
    states, episodes, runs = (
        align([vars(each)[name].cpu().numpy() for each in (first, second)])
        for name in ("states", "episodes", "runs")
    )
    nested = [(part, whole) for part, whole in (episodes, episodes[::-1]) if (part <= whole).all()]
    if (first.swept or second.swept) and not nested:
        return 0.0  # listed first states agree by design, and their outcomes do not agree
    if runs.all(0).any():
        return math.inf
    # A fresh sample that meets episodes which the other holds once would meet new ones too.
    nothing_new = [spike(whole[part > 0], 1) for part, whole in nested]
    return pooled([too_equal(*states), too_equal(*episodes), *nothing_new])
