"""What only a simulator knows about a candidate. None of it reaches a selector."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.transitions import Transitions
from ...domains.base import Domain
from ...domains.finite import FiniteMDP
from ...models.policy import TargetPolicy
from ...selection.candidates import Candidate, Policy, call, logged_actions, state_values


def true_bellman_errors(
    candidates: Sequence[Candidate],
    domain: Domain,
    probe: Transitions,
    *,
    policy: Policy | None = None,
    draws: int = 16,
    seed: int = 0,
) -> Tensor:
    """‖Q - TQ‖² of each candidate, over the states and actions of `probe`.

    T is exact in a finite or deterministic domain. Elsewhere each row has `draws`
    successors, and the variance of their mean is subtracted, which leaves no bias.
    """
    actions = logged_actions(probe)

    def best(q_values: Tensor, states: Tensor) -> Tensor:
        if policy is None:
            return state_values(q_values, None)
        return state_values(q_values, TargetPolicy(policy, q_values.shape[1])(states))

    if isinstance(domain, FiniteMDP):
        tables = [call(candidate, domain.states) for candidate in candidates]
        gaps = [q.numpy() - domain.backup(best(q, domain.states).numpy()) for q in tables]
        cells = domain.index(probe.observations), actions.numpy()
        return torch.tensor(np.array([np.mean(gap[cells] ** 2) for gap in gaps]))
    draws = 1 if domain.true_value_rollouts == 1 else draws
    step = domain.step(
        probe.observations.numpy().repeat(draws, axis=0),
        actions.numpy().repeat(draws),
        np.random.default_rng(seed),
    )
    following, rewards, ended = map(torch.from_numpy, step)
    errors = []
    for candidate in candidates:
        tails = best(call(candidate, following), following).masked_fill(ended, 0)
        backups = (rewards + domain.gamma * tails).view(-1, draws)
        values = call(candidate, probe.observations).gather(1, actions[:, None])[:, 0]
        noise = backups.var(1) / draws if draws > 1 else 0.0
        errors.append(((backups.mean(1) - values).square() - noise).mean())
    return torch.stack(errors)
