"""All the checks of what a certificate assumes. docs/checks.md describes them.

Withholding a certificate never makes one false, so they see all the data and cost no δ.
"""

from collections.abc import Sequence
from itertools import chain

from ..data.fingerprint import Fingerprint
from ..models.policy import TargetPolicy
from .horizon import forgetting_gap
from .independence import chunks, copies, groups_by_state, sized_by_outcome
from .refutations import not_covered, not_stationary, still_remembers
from .reuse import used_before
from .sample import Sample


def objection(
    sample: Sample,
    folds: Sequence[Sample],
    used: Sequence[Fingerprint],
    policy: TargetPolicy | None = None,
) -> str | None:
    """Why a sample can have no certificate, or None.

    ``folds`` hold all of its units. ``used`` is of the data that made the priors, the features,
    the function or the policy.
    """
    declared, survey = sample.declared, sample.survey
    reason = used_before(survey.fingerprint, used) or groups_by_state(survey)
    if declared.forgetting_time is None:
        reason = reason or copies(survey, long_runs=False) or chunks(survey)
        reason = reason or sized_by_outcome(survey)
        if declared.stationary and not declared.off_policy:
            reason = reason or not_stationary(survey)
    else:
        gap, stated = (
            forgetting_gap(declared.forgetting_time, 1),
            "{}={:g}".format(*declared.memory),
        )
        reason = reason or copies(survey, long_runs=True)
        reason = reason or still_remembers(sample.first, gap, stated)
    if reason is None and policy is not None and declared.concentrability is not None:
        return not_covered(
            survey,
            chain.from_iterable(fold.units() for fold in folds),
            policy,
            gamma=declared.gamma,
            concentrability=declared.concentrability,
            untimed=sample.untimed,
        )
    return reason
