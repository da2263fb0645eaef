"""All the checks of what a certificate assumes. docs/checks.md describes them.

Withholding a certificate never makes one false, so they see all the data and cost no δ.
"""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from ..data.episodes import Episodes
from ..data.fingerprint import Fingerprint
from .declarations import Declarations
from .horizon import forgetting_gap
from .independence import chunks, copies, groups_by_state
from .refutations import not_covered, not_stationary, still_remembers
from .reuse import used_before
from .survey import Survey


def objection(
    survey: Survey,
    declared: Declarations,
    *,
    used: Sequence[Fingerprint] = (),
    runs: Iterable[Episodes] = (),
    units: Iterable[Episodes] = (),
    policy: Callable[[Tensor], Tensor] | None = None,
) -> str | None:
    """Why the surveyed data can have no certificate, or None.

    Args:
        used: of the data that made the priors, features, function or policy.
        runs: the whole trajectories, which are read only to test a forgetting time.
        units, policy: the units that are bet on, and the target's (n, actions) probabilities,
            which are read only to test a concentrability.
    """
    tau, reason = declared.forgetting_time, used_before(survey.fingerprint, used)
    if tau is None:
        reason = (
            reason or groups_by_state(survey) or copies(survey, long_runs=False) or chunks(survey)
        )
        if declared.stationary and not declared.off_policy:
            reason = reason or not_stationary(survey)
    else:
        reason = reason or copies(survey, long_runs=True)
        for batch in runs:
            reason = reason or still_remembers(batch, forgetting_gap(tau, 1), declared.memory)
    if reason is None and policy is not None and declared.concentrability is not None:
        return not_covered(
            survey, units, policy, gamma=declared.gamma, concentrability=declared.concentrability
        )
    return reason
