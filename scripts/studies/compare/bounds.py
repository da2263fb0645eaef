"""Two rival certified intervals. Each end gets half of δ.

Where a method has two published forms, both get the whole δ and the better end is kept, which
favours the rival.
"""

import math

import numpy as np

from .tabular import MOST_BACKUPS, Model
from .trial import Trial

PILOT = 20  # one episode in so many chooses the threshold


def hcope(trial: Trial, delta: float) -> tuple[float, float]:
    """Thomas, Theocharous and Ghavamzadeh (2015), on whole returns and on each decision's reward.

    For the upper end, rewards change sign. What follows a truncation counts at its worst.
    """
    task, rewards = trial.task, trial.padded(trial.data.rewards.numpy())
    cut = trial.padded(trial.ended).sum(1) == 0
    tails = np.zeros((len(cut), 2))
    for episode, length in zip(np.flatnonzero(cut), np.bincount(trial.places[0])[cut], strict=True):
        tails[episode] = task.gamma**length * np.array(task.return_range(length))
    ends = []
    for side, sign in enumerate((1, -1)):
        worst = task.return_range()[side]
        returns = rewards @ trial.discounts + tails[:, side]
        forms = [trial.weights[:, -1] * sign * (returns - worst)]
        if "return_range" not in task.declarations:
            least = min(0, sign * task.declarations["reward_range"][side])
            logged = np.maximum(trial.padded(np.ones(len(trial.data))), ~cut[:, None])
            beyond = task.gamma ** len(trial.discounts) * task.return_range(rewards.shape[1])[side]
            gains = (trial.weights * logged * (sign * rewards - least)) @ trial.discounts
            forms.append(gains - ~cut * trial.weights[:, -1] * sign * beyond)
        ends.append(worst + sign * max(0, *(truncated_mean(form, delta / 2) for form in forms)))
    return ends[0], ends[1]


def truncated_mean(values: np.ndarray, delta: float) -> float:
    """Their Theorem 1 with one threshold c: a lower bound on the mean of values of at least 0.

    With Y = min(X, c) it is mean(Y) - 7c ln(2/δ) / (3(n - 1)) - √(2 ln(2/δ) var(Y) / n).
    """
    pilot, rest = np.split(values, [max(len(values) // PILOT, 2)])
    count, cost = len(rest), math.log(2 / delta)

    def bound(sample: np.ndarray, threshold: float) -> float:
        capped = np.minimum(sample, threshold)
        spread = math.sqrt(2 * cost * capped.var(ddof=1) / count)
        return float(capped.mean() - 7 * threshold * cost / (3 * (count - 1)) - spread)

    thresholds = np.quantile(pilot, np.linspace(0, 1, 101))
    return bound(rest, max(thresholds, key=lambda threshold: bound(pilot, threshold)))


def robust_dp(model: Model, delta: float) -> tuple[float, float]:
    """Robust dynamic programming (Iyengar, 2005), with a set for each state and action.

    One form takes the worst next state within an L1 ball, by Weissman et al.'s (2003) inequality,
    and Hoeffding's interval for the reward. The other takes Hoeffding's interval for the whole
    backup, and so does not pay for the number of states. Counts are treated as fixed.
    """
    task, counts = model.trial.task, model.counts.ravel()
    policy = model.trial.choices(
        model.trial.data.observations.new_tensor(range(model.size))[:, None]
    )
    cost = math.log(2 * 3 * np.count_nonzero(policy) / delta)  # rewards, successors, first states
    margin = np.where(counts > 0, np.sqrt(cost / (2 * counts.clip(min=1))), np.inf)
    moved = np.sqrt((cost + (model.size + 1) * math.log(2)) / (2 * counts.clip(min=1)))
    known = np.flatnonzero((moved < 1) & (policy.ravel() > 0))
    onward = model.onward[known].toarray() / counts[known, None]
    onward = np.column_stack([onward, 1 - onward.sum(1)])  # the last state is the end
    reward_width = np.ptp(task.declarations.get("reward_range", task.return_range()))
    first = model.states[model.trial.places[1] == 0]
    ends = []
    for side, sign in enumerate((1, -1)):
        rewards = sign * model.paid.ravel() / counts.clip(min=1)
        values = np.full(model.size, 0.0 if task.horizon else sign * task.return_range()[side])
        for step in reversed(range(task.horizon or MOST_BACKUPS)):
            allowed = task.return_range(step if task.horizon else 0)
            backup = rewards + task.gamma * model.onward @ values / counts.clip(min=1)
            q_values = backup - margin * np.ptp(allowed)
            worst = _worst_mean(onward, np.append(values, 0), moved[known])
            in_ball = rewards[known] - margin[known] * reward_width + task.gamma * worst
            q_values[known] = np.maximum(q_values[known], in_ball)
            q_values = q_values.clip(min=sign * allowed[side]).reshape(model.shape)
            last, values = values, (policy * q_values).sum(1)
            if not task.horizon and np.abs(values - last).max() < 1e-6 * np.ptp(allowed):
                break
        spread = np.ptp(values) * math.sqrt(math.log(2 * 3 / delta) / (2 * len(first)))
        ends.append(sign * max(values[first].mean() - spread, values.min()))
    return float(ends[0]), float(ends[1])


def _worst_mean(probabilities: np.ndarray, values: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Each row's mean of ``values`` once ``moved`` of its mass goes from the best to the worst."""
    order = np.argsort(values)
    kept = np.minimum(probabilities[:, order].cumsum(1), 1 - moved[:, None])
    return np.diff(kept, prepend=0) @ values[order] + moved * values.min()
