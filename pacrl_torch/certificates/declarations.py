"""What a certificate is asked to state, what it may assume, and how it shares δ."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..bounds.mixing import forgetting_from_mixing
from ..data.checks import check_at_least, check_count, check_delta, check_gamma
from ..data.ranges import ReturnRange

SHARES = {"value_error": 0.6, "policy_value": 0.4, "visited_error": 0.3, "bellman_residual": 0.3}
BASELINE_SHARE = 1.0  # on the same scale, for the gain over a baseline
CONSTANT_SHARE = 0.25  # of the policy value's part, for the gain over the best constant
CLAIMS = (*SHARES, "gain_over_constant", "gain_over_baseline")
DEFAULT_CLAIMS = ("value_error", "policy_value", "gain_over_constant")
TARGET_SHARE = 0.8


@dataclass(frozen=True)
class Declarations:
    """Checked options. ``deltas`` gives each claim that is bet on its part of ``delta``.

    ``target_delta`` is the part for a target policy's value, bounded without a concentrability.
    A ``mixing_time`` also sets the ``forgetting_time`` that it implies.
    """

    gamma: float
    limits: ReturnRange | None
    delta: float
    deltas: dict[str, float]
    stationary: bool
    horizon: int | None
    finite_horizon: int | None
    forgetting_time: float | None
    mixing_time: float | None
    off_policy: bool
    concentrability: float | None
    declared: tuple[str, ...]
    target_delta: float = 0.0

    @staticmethod
    def check(
        *,
        gamma: float,
        reward_range: Sequence[float] | None = None,
        return_range: Sequence[float] | None = None,
        delta: float = 0.05,
        stationary: bool = False,
        claims: Sequence[str] | None = None,
        horizon: int | None = None,
        finite_horizon: int | None = None,
        forgetting_time: float | None = None,
        mixing_time: float | None = None,
        off_policy: bool = False,
        concentrability: float | None = None,
        assumptions: Sequence[str] = (),
        baseline: bool = False,
    ) -> "Declarations":
        """Build from the options of `evaluate`, refusing those that cannot go together."""
        gamma, delta = check_gamma(gamma), check_delta(delta)
        if stationary not in (True, False):
            raise ValueError(f"stationary is {stationary!r}. Pass True or False.")
        if mixing_time is not None:
            if forgetting_time is not None:
                raise ValueError("mixing_time and forgetting_time say the same. Pass only one.")
            forgetting_time = forgetting_from_mixing(mixing_time)
        if forgetting_time is not None:
            forgetting_time = check_at_least(forgetting_time, 1, "forgetting_time")
            stationary = True
        if concentrability is not None:
            concentrability = check_at_least(concentrability, 1, "concentrability")
            if not off_policy:
                raise ValueError("concentrability is about a target policy. Pass policy= too.")
        limits = None
        if finite_horizon is not None:
            finite_horizon = check_count(finite_horizon, "finite_horizon")
            if stationary:
                raise ValueError(
                    "A task with a finite_horizon has no stationary distribution. Leave out "
                    "stationary and the forgetting or mixing time."
                )
            if reward_range is not None and return_range is None:
                limits = ReturnRange.declare(0.0, reward_range, None)
                assert limits is not None
                ends = reach(limits, gamma, torch.tensor(finite_horizon))
                limits = ReturnRange(float(ends[0]), float(ends[1]), limits.rewards)
        if gamma == 1 and (stationary or concentrability):
            raise ValueError(
                "stationary, mixing_time, forgetting_time and concentrability need gamma < 1. "
                "With gamma = 1, leave them out and log complete episodes."
            )
        if baseline and off_policy:
            raise ValueError(
                "baseline= compares state values of the policy that logged the data. Leave out "
                "policy=, or choose among action values with select."
            )
        names = _names(claims, off_policy, concentrability is not None)
        if "gain_over_baseline" in names and not baseline:
            raise ValueError(
                "gain_over_baseline compares two functions. Pass baseline= to certify."
            )
        valued = off_policy and forgetting_time is None and "policy_value" in (claims or SHARES)
        rest = delta * (1 - TARGET_SHARE * valued)
        return Declarations(
            target_delta=delta - rest,
            gamma=gamma,
            limits=limits or ReturnRange.declare(gamma, reward_range, return_range),
            finite_horizon=finite_horizon,
            delta=delta,
            deltas=_share_out(rest, names, baseline),
            stationary=bool(stationary),
            horizon=None if horizon is None else check_count(horizon, "horizon"),
            forgetting_time=forgetting_time,
            mixing_time=mixing_time,
            off_policy=off_policy,
            concentrability=concentrability,
            declared=(assumptions,) if isinstance(assumptions, str) else tuple(assumptions),
        )

    @property
    def bounded(self) -> ReturnRange:
        """``limits``, for code that runs only once a range is known."""
        assert self.limits is not None
        return self.limits

    @property
    def memory(self) -> tuple[str, float | None]:
        """The option that says how soon long trajectories forget, and its value."""
        if self.mixing_time is None:
            return "forgetting_time", self.forgetting_time
        return "mixing_time", self.mixing_time

    def tail(self, steps: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The range of the return that is still to come after an episode's first ``steps``."""
        limits = self.bounded
        if self.finite_horizon is None or limits.rewards is None:
            return limits.low, limits.high
        low, high = reach(limits, self.gamma, self.finite_horizon - steps)
        return limits.clip(low), limits.clip(high)

    def possible_returns(self, seen: Tensor, discounts: Tensor, steps: Tensor) -> Tensor:
        """(n, 2) the lowest and highest return, given what was ``seen`` up to so many steps."""
        ends = [seen + discounts * end for end in self.tail(steps)]
        return self.bounded.clip(torch.stack(ends)).T

    def assumptions(
        self, *, paired: bool, clustered: bool, joined: int, fixed: str, steps: int | None
    ) -> tuple[str, ...]:
        """All that the certificate takes on trust.

        ``fixed`` names what must not know the data, and ``steps`` caps the visited states.
        """
        assert self.limits is not None
        states = "observations" if self.finite_horizon is None else "observations with their step"
        amount = "number of units" if self.forgetting_time is None else "trajectories' lengths"
        whose, policy = "the return from every reachable state", ""
        if self.off_policy:
            whose, policy = "the target policy's return after any action", ", the target policy"
        lines = [
            f"the {states} are Markov states",
            f"{whose} is in [{self.limits.low:g}, {self.limits.high:g}]",
            f"{fixed}{policy}, the options and the {amount} were fixed without these data",
        ]
        if not self.off_policy or self.forgetting_time is not None:
            lines[0] += ", and one Markov policy logged all the data"
        if self.forgetting_time is not None:
            option, time = self.memory
            lines.append(
                "the trajectories are independent runs, or separate parts of runs, of a chain with "
                f"{option.replace('_', ' ')} at most {time:g}; first states mean its stationary "
                "distribution"
            )
        else:
            units = "clusters" if clustered else "groups" if paired else "trajectories"
            lines.append(f"the {units} are independent and identically distributed")
            if clustered:
                lines.append(
                    "each cluster counts once, and its number of episodes did not depend on "
                    "their outcomes"
                )
            if self.stationary and not self.off_policy:
                lines.append("first states are stationary, or the visitation of complete episodes")
        if self.finite_horizon is not None:
            lines.append(
                f"the task ends after {self.finite_horizon} steps, and each episode is logged "
                "from its first"
            )
        # Tails before a horizon, windows and single steps are bounded by the rewards' own range.
        parts = (self.finite_horizon or 1) > 1 or self.stationary
        if self.limits.rewards and (parts or "bellman_residual" in self.deltas):
            lines.append("every reward is in [{:g}, {:g}]".format(*self.limits.rewards))
        if paired:
            lines.append(
                "a group's rollouts are independent given their first state, and their number "
                "did not depend on their outcomes"
            )
        if joined:
            lines.append("an episode that starts where a truncated one stopped continues it")
        if steps is not None:
            lines.append(
                f"visited states mean each episode's first {steps} steps, and whether a step was "
                "logged did not depend on its outcome or on anything later"
            )
        if self.concentrability is not None:
            lines.append(
                f"the target policy's discounted occupancy is at most {self.concentrability:g} "
                "times the distribution of visited states and actions"
                + ("" if steps is None else f" in those first {steps} steps")
            )
        return (*lines, *self.declared)


def reach(limits: ReturnRange, gamma: float, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest discounted sum of 1 to ``steps`` rewards."""
    assert limits.rewards is not None
    (low, high), steps = limits.rewards, steps.double()
    span = steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)
    return (low * span).clamp(max=low), (high * span).clamp(min=high)


def _share_out(delta: float, names: Sequence[str], baseline: bool) -> dict[str, float]:
    """Each claim's part of δ. The best constant is the policy's value, so it needs that claim."""
    shares = {name: SHARES[name] for name in names if name in SHARES}
    if "gain_over_constant" in names:
        shares["policy_value"] = SHARES["policy_value"] * (1 - CONSTANT_SHARE)
        shares["gain_over_constant"] = SHARES["policy_value"] * CONSTANT_SHARE
    if baseline:
        shares["gain_over_baseline"] = BASELINE_SHARE
    return {name: delta * share / sum(shares.values()) for name, share in shares.items()}


def _names(claims: Sequence[str] | None, off_policy: bool, covered: bool) -> list[str]:
    given = [claims] if isinstance(claims, str) else claims
    names = list(DEFAULT_CLAIMS if given is None else dict.fromkeys(given))
    if not names or not set(names) <= set(CLAIMS):
        raise ValueError(f"claims is {claims!r}. Name one or more of {', '.join(CLAIMS)}.")
    if not off_policy:
        return names
    provable = {"bellman_residual", "policy_value", *(("value_error",) if covered else ())}
    if given is not None and not set(names) <= provable:
        raise ValueError(
            "Under a target policy the logs certify only policy_value and bellman_residual; "
            "value_error follows from the residual if you declare concentrability=."
        )
    # The value error follows from the residual, at no further cost in δ.
    return ["bellman_residual", *(["policy_value"] if covered and "policy_value" in names else [])]
