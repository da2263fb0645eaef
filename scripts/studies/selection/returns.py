"""The true return of a candidate's greedy policy."""

import math

import numpy as np
import torch

from pacrl_torch.domains.base import Domain
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.selection.candidates import (
    Candidate,
    call,
)


def greedy_return(
    candidate: Candidate, domain: Domain, *, episodes: int = 128, seed: int = 0
) -> float:
    """The mean discounted return of the greedy policy from the domain's first states.

    It is exact in a finite domain. Elsewhere rollouts stop at a discount of 1%, and one seed
    gives every candidate the same first states.
    """
    if isinstance(domain, FiniteMDP):
        greedy = call(candidate, domain.states).argmax(1).numpy()
        return float(domain.first @ domain.replace(policy=greedy, first=domain.first).values)
    generator = np.random.default_rng(seed)
    states, total = domain.start(episodes, generator), 0.0
    for time in range(math.ceil(math.log(0.01, min(max(domain.gamma, 0.01), 0.995)))):
        actions = call(candidate, torch.from_numpy(states)).argmax(1).numpy()
        step = domain.step(states, actions, generator)
        total += domain.gamma**time * step.rewards.sum()
        if len(states := step.next_states[~step.terminations]) == 0:
            break
    return float(total / episodes)
