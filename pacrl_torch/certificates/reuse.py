"""Whether the data that is to be certified also made a prior, a function or features."""

import math
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from torch import nn

from ..data.fingerprint import Fingerprint, distinct
from ..data.keys import align
from ..models.prior import GaussianPrior
from .evidence import DECISIVE, pooled, spike, too_equal
from .result import Result

_TRAINED_ON: WeakKeyDictionary[nn.Module, tuple[Fingerprint, ...]] = WeakKeyDictionary()


def note_training(modules: Iterable[nn.Module], fingerprint: Fingerprint) -> None:
    """Remember, for as long as they exist, that gradients from these data reached the modules."""
    for module in modules:
        known = _TRAINED_ON.get(module, ())
        if fingerprint not in known and any(p.requires_grad for p in module.parameters(False)):
            _TRAINED_ON[module] = (*known, fingerprint)


def fingerprints_of(results: Iterable[Result], *things: object) -> tuple[Fingerprint, ...]:
    """Of the data that made ``results``, and any priors, posteriors or networks in ``things``."""
    found = [fingerprint for result in results for fingerprint in result.fingerprints]
    for part in (m for thing in things if isinstance(thing, nn.Module) for m in thing.modules()):
        found += part.fingerprints if isinstance(part, GaussianPrior) else _TRAINED_ON.get(part, ())
    return distinct(found)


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
