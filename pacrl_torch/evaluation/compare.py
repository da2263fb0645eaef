"""Is a new policy better than the one that wrote the logs?"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..certificates.approximate import Interval, narrowed, within
from ..certificates.certifier import refusal
from ..certificates.declarations import Declarations
from ..certificates.result import consulted_results, finite_or_none
from ..certificates.reuse import fingerprints_of
from ..certificates.support import Support
from ..data.fingerprint import Fingerprint
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from .ingredients import Function
from .off_policy import CROSSED, Judged, Logs, check_estimator

MOST_DATA = 1000  # times the present data; a gain that needs more is called too small to tell
LOGGER = "the logging policy"
MOST_ANSWERS = 3  # policies that each get a sentence at the head of a summary
MARKOV = "the observations are Markov states that hold all that the logger acted on"
UNCERTIFIED = (
    "the episodes, or their clusters, are independent and identically distributed",
    "the policies were made without these data",
)


@dataclass(frozen=True)
class Verdict:
    """One policy against the baseline. Print it for a sentence.

    Attributes:
        gain: the estimated value of the policy, less that of the baseline.
        interval: (low, high) for the gain. It is approximate, and needs no range.
        certified: (low, high) for the gain, proved under ``assumptions``. It is None if there is
            no range or the data refutes an assumption; ``reason`` says why it is None or vacuous.
        value, baseline_value: the two estimates.
        support: how far the logs cover the policy.
        estimates: the gain by each estimator that the logs allow, with its approximate interval.
        more_data: about how many times the present data would tell, if the gain is as estimated.
            It is None if the data tells already, or if more of the same would not.
    """

    name: str
    baseline: str
    gain: float
    interval: Interval
    certified: Interval | None
    value: float
    baseline_value: float
    support: Support
    estimates: dict[str, tuple[float, float, float]]
    more_data: float | None
    assumptions: tuple[str, ...]
    reason: str | None

    @property
    def outcome(self) -> Literal["better", "worse", "cannot tell"]:
        """What the approximate interval says."""
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "cannot tell"

    @property
    def proved(self) -> bool:
        """Whether the certified interval excludes 0 too."""
        return self.certified is not None and not self.certified[0] <= 0 <= self.certified[1]

    def to_dict(self) -> dict[str, Any]:
        """The figures, as values that JSON can hold. An infinite end is None."""
        return vars(self) | {
            "outcome": self.outcome,
            "proved": self.proved,
            "interval": finite_or_none(self.interval),
            "support": self.support.to_dict(),
            "estimates": {name: finite_or_none(each) for name, each in self.estimates.items()},
        }

    @property
    def answer(self) -> str:
        """The outcome in one sentence."""
        figures = "gain {:.3g}, approximately {:.3g} to {:.3g}".format(self.gain, *self.interval)
        if self.outcome == "cannot tell":
            question = f"whether {self.name} is better than {self.baseline}"
            return f"The logs cannot tell {question} ({figures})."
        how = "certainly" if self.proved else "probably"
        return f"{self.name} is {how} {self.outcome} than {self.baseline} ({figures})."

    @property
    def details(self) -> list[str]:
        """Indented lines on the values, the certificate, the coverage and what would tell."""
        lines = [f"estimated value {self.value:.4g}, against {self.baseline_value:.4g}"]
        if self.certified is not None and self.reason is None:
            lines.append("certified gain {:.3g} to {:.3g}".format(*self.certified))
        lines += [self.support.gaps] if self.support.gaps else []
        if self.more_data is not None:
            times = f"about {float(f'{self.more_data:.2g}'):g} times as much data"
            lines.append(f"{times} would tell, if the gain is as estimated")
        elif self.outcome == "cannot tell" and self.support.markov:
            lines.append("more data of the same kind is unlikely to tell")
        if not self.support.markov:
            lines.append("the observations do not look Markov, so log action_probabilities")
        return [f"  {line}" for line in lines]

    def __str__(self) -> str:
        return "\n".join([self.answer, "", *self.details])


@dataclass(frozen=True, repr=False)
class Comparison(Mapping[str, Verdict]):
    """A `Verdict` for each policy, by name. All intervals of one kind share ``delta``."""

    verdicts: dict[str, Verdict]
    delta: float

    def __getitem__(self, name: str) -> Verdict:
        return self.verdicts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.verdicts)

    def __len__(self) -> int:
        return len(self.verdicts)

    def to_dict(self) -> dict[str, Any]:
        """Each verdict's figures, by name."""
        return {name: verdict.to_dict() for name, verdict in self.items()}

    def __repr__(self) -> str:
        verdicts = sorted(self.values(), key=lambda verdict: -verdict.gain)
        lines = [verdict.answer for verdict in verdicts]
        if many := len(verdicts) > MOST_ANSWERS:
            counts = Counter(verdict.outcome for verdict in verdicts)
            lines[1:] = [
                f"Of {len(verdicts)} policies, {counts['better']} look better than "
                f"{verdicts[0].baseline} and {counts['worse']} worse; for {counts['cannot tell']} "
                "the logs cannot tell."
            ]
        lines.append("")
        for verdict in verdicts:
            lines += [verdict.answer if many else f"{verdict.name}:", *verdict.details]
        reasons = dict.fromkeys(verdict.reason for verdict in verdicts if verdict.reason)
        lines += [f"Not certified: {reason}." for reason in reasons]
        if any(verdict.reason is None for verdict in verdicts):
            lines.append(f"The certified gains hold together with probability {1 - self.delta:g}.")
        needs = assumptions_of(verdicts)
        return "\n".join([*lines, "Assumes:", *(f"  - {line}" for line in needs)])


def assumptions_of(verdicts: Sequence[Verdict]) -> tuple[str, ...]:
    """What the estimates take on trust, then what the certified gains do."""
    proved = [verdict for verdict in verdicts if verdict.reason is None]
    needs = dict.fromkeys(line for verdict in proved for line in verdict.assumptions)
    return (f"for the estimates, {MARKOV}", *(needs or UNCERTIFIED))


@torch.no_grad()
def compare(
    data: Transitions | TransitionStream,
    policies: Mapping[str, Function] | Function,
    *,
    gamma: float,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    finite_horizon: int | None = None,
    baseline: Function | str | None = None,
    features: Function | None = None,
    estimator: str = "auto",
    delta: float = 0.05,
    seed: int = 0,
    assumptions: Sequence[str] = (),
    device: torch.device | str | None = None,
) -> Comparison:
    """Estimate and certify how much more each policy is worth than a baseline, on the same logs.

    Args:
        policies: by name, or one alone, which is named "policy". Each maps (n, ...) observations
            to (n,) actions, (n, actions) probabilities, (n, k) continuous actions or a
            ``torch.distributions.Distribution``, and was made without these data.
        baseline: a policy, or the name of one. By default the policy that logged the data.
        features: of the states, for linear values where they do not recur; by default chosen.
        estimator: ``auto``, ``direct``, ``marginalised``, ``importance_sampling``,
            ``weighted_importance_sampling``, ``doubly_robust`` or ``weighted_doubly_robust``.
        delta: the probability that any certified interval misses, and about that of any
            approximate one.

    The other arguments are those of `evaluate`.
    """
    check_estimator(estimator)
    asked = Declarations.check(
        gamma=gamma,
        reward_range=reward_range,
        return_range=return_range,
        finite_horizon=finite_horizon,
        delta=delta,
        off_policy=True,
        assumptions=assumptions,
    )
    named = dict(policies) if isinstance(policies, Mapping) else {"policy": policies}
    title = LOGGER if baseline is None else "the baseline"
    if isinstance(baseline, str):
        if baseline not in named:
            raise ValueError(f"baseline is {baseline!r}. Pass a policy, or one of {list(named)}.")
        title, baseline = baseline, named.pop(baseline)
    if not named:
        raise ValueError("There is no policy to compare. Pass policies={name: policy}.")
    logs = Logs.of(data, asked, features, seed=seed, device=device)
    with consulted_results() as sources:
        targets = [logs.target(policy) for policy in (baseline, *named.values())]
    reason = why_uncertified(logs, fingerprints_of(sources, baseline, *named.values()))
    rival, *others = logs.judge_all(targets)
    verdicts = {
        name: verdict_of((name, title), judged, rival, estimator, asked.delta / len(named), reason)
        for name, judged in zip(named, others, strict=True)
    }
    return Comparison(verdicts, asked.delta)


def why_uncertified(logs: Logs, used: Sequence[Fingerprint]) -> str | None:
    """Why no gain may be certified. ``used`` are the data that made the policies."""
    if logs.sample.first_states is not None:
        return "a certificate is about the logged first states. Leave first_states out"
    stated = refusal(logs.sample, logs.halves, (*logs.used, *used), None)
    return stated.reason if stated else None


def _trust(baseline: Judged) -> str:
    """What a certified gain assumes of its baseline."""
    limits = baseline.logs.sample.declared.bounded
    bounded = f"return after any action is in [{limits.low:g}, {limits.high:g}]"
    if baseline.policy is None:
        return f"the logging policy's {bounded}"
    return f"the baseline was fixed without these data, and its {bounded}"


def verdict_of(
    names: tuple[str, str],
    judged: Judged,
    rival: Judged,
    estimator: str,
    delta: float,
    reason: str | None,
    *,
    every_estimator: bool = True,
) -> Verdict:
    """One policy against a baseline. ``reason`` withholds the certified interval."""
    logs, mine, theirs = judged.logs, judged.estimates, rival.estimates
    for each in (mine, theirs):
        each.check_probabilities()
    needs: tuple[str, ...] = ()
    certified = None
    if reason is None:
        proved = judged.gain_bounds(rival, delta)
        certified, reason = proved.bounds, proved.reason
        needs = logs.assumptions(replace(proved, assumptions=(*proved.assumptions, _trust(rival))))
        if certified[0] > certified[1]:
            certified, needs, reason = None, (), CROSSED

    def gain_by(name: str) -> tuple[float, float, float]:
        pairs = [a - b for a, b in zip(mine.named(name), theirs.named(name), strict=True)]
        return float(pairs[0].value), *logs.approximate(pairs, delta, gain=True)

    shown = [name for name in mine.names if name in theirs.names] if every_estimator else ["auto"]
    estimates = {name: gain_by(name) for name in shown}
    found, *ends = gain_by(estimator)
    limits, base = logs.sample.declared.limits, theirs.named(estimator)[0]
    if limits is not None:  # the policy's own value lies in the range
        least, most = base.interval(delta)
        reach = (limits.low - min(most, limits.high), limits.high - max(least, limits.low))
        ends = [within(end, reach) for end in ends]
    gain, interval = narrowed(found, (ends[0], ends[1]), certified)
    unknown = logs.sample.first.unknown
    paired = mine.named(estimator)[1] - theirs.named(estimator)[1]
    room = abs(gain) - (paired.below if gain > 0 else paired.above)
    times = (paired.margin(delta) / room) ** 2 if room > 0 else math.inf
    open_question = interval[0] <= 0 <= interval[1] and times < MOST_DATA and not unknown
    return Verdict(
        *names,
        gain=gain,
        interval=interval,
        certified=certified,
        value=float(base.value + gain),
        baseline_value=float(base.value),
        support=mine.support,
        estimates=estimates,
        more_data=2 * max(float(times), 1.0) if open_question else None,  # for a power of 80%
        assumptions=needs,
        reason=reason,
    )
