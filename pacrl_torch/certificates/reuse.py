"""Whether the data that is to be certified also made a prior, a function or features."""

import math
from collections.abc import Sequence

from ..data.fingerprint import Fingerprint
from ..data.keys import align
from .evidence import DECISIVE, pooled, spike, too_equal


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
