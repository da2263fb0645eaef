"""Policy values in a model learnt from the data, and Theorem 3's bound on their error."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array
from scipy.sparse.linalg import gmres
from scipy.spatial import KDTree
from torch import Tensor

from ..data.transitions import Transitions
from ..features.numbers import row_keys
from ..models.policy import TargetPolicy
from .candidates import logged_actions
from .regression.columns import principal_axes, rows_by_code, totals
from .sample import as_vectors, state_offset

NEIGHBOURS = 5


class LearntModel:
    """A decision process that replays logged transitions.

    From a logged state and action it draws one of that pair's own transitions, so on a finite
    process it is the maximum-likelihood model. From any other it draws from the five nearest
    logged states at which the action was taken.
    """

    def __init__(self, data: Transitions) -> None:
        self.data, self._next_observations = data.to("cpu"), data.next_observations
        self._offset = state_offset(self.data)
        states, actions = (
            as_vectors(self.data.observations, self._offset),
            logged_actions(self.data),
        )
        self._project = principal_axes(states, 8)
        self._keys, cells = (row_keys(states) + actions).unique(return_inverse=True)
        sums, counts = totals(self._project(states), cells, len(self._keys))
        shares = (1 / counts[cells]).numpy()
        self._mean_by_cell = csr_array((shares, (cells.numpy(), np.arange(len(data)))))
        owners = torch.zeros_like(self._keys).scatter_(0, cells, actions)
        self._trees = {
            action: (members, KDTree((sums[members] / counts[members, None]).numpy()))
            for action, members in rows_by_code(owners).items()
        }

    def value(self, first: Tensor, policy: TargetPolicy, *, gamma: float) -> float:
        """A policy's mean value at the states `first`."""
        data, next_odds = self.data, policy(self._next_observations).cpu()
        onward = self._successors(data.next_observations, next_odds * ~data.terminations[:, None])
        system = eye_array(len(self._keys)) - gamma * (self._mean_by_cell @ onward)
        rewards = self._mean_by_cell @ data.rewards.numpy()
        q_values, failed = gmres(system, rewards, rtol=1e-10, restart=100, maxiter=100)
        if failed:
            raise ValueError("A policy's value in the model does not converge. Lower gamma.")
        return float((self._successors(first.cpu(), policy(first).cpu()) @ q_values).mean())

    def _successors(self, observations: Tensor, odds: Tensor) -> csr_array:
        """(n, cells) the probability that each logged pair stands in for the policy's move."""
        states = as_vectors(observations, self._offset)
        matrix = csr_array((len(states), len(self._keys)))
        for action, shares in enumerate(odds.T):
            rows = shares.nonzero()[:, 0]
            if len(rows) == 0:
                continue
            members, tree = self._trees[action]
            ranks = list(range(1, min(NEIGHBOURS, len(members)) + 1))
            cells = members[tree.query(self._project(states[rows]).numpy(), k=ranks)[1]]
            keys = row_keys(states[rows]) + action
            own = torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)
            cells = torch.where((self._keys[own] == keys)[:, None], own[:, None], cells)
            weights = (shares[rows] / len(ranks)).repeat_interleave(len(ranks))
            index = rows.repeat_interleave(len(ranks)).numpy(), cells.flatten().numpy()
            matrix = matrix + csr_array((weights.numpy(), index), shape=matrix.shape)
        return matrix


def model_error_bound(
    truth: tuple[np.ndarray, np.ndarray],
    model: tuple[np.ndarray, np.ndarray],
    policy: np.ndarray,
    first: np.ndarray,
    *,
    gamma: float,
) -> float:
    """Equation 19 on a finite process: a bound ε on the error of a policy's value in a model.

    By Theorem 3, the policy that is best in the model loses at most twice the largest ε. With the
    counting measure, the paper's constant works out as

        ε = ‖ρ/ρ̂‖_ρ̂ · √(max ρ̂) · (‖r̂ - r‖ + γ·√S·V_max·‖δ_p‖) / (1 - γ),

    where ρ̂ is the policy's stationary distribution in the model, and δ_p is the largest error of
    a transition probability over the actions. It is infinite unless ρ̂ covers ρ. It needs the true
    process, so it checks the theorem and cannot be computed from logs.

    Args:
        truth, model: (S, A, S) transition probabilities and (S, A) mean rewards.
        policy: (S, A) probabilities.
        first: (S,) the distribution ρ of first states.
        gamma: The discount, below 1.
    """
    size = len(first)
    chain = np.einsum("sa,sat->st", policy, model[0])
    balance = np.vstack([chain.T - np.eye(size), np.ones(size)])
    stationary = np.linalg.lstsq(balance, np.eye(size + 1)[-1], rcond=None)[0]
    if stationary[first > 0].min() < 1e-12:
        return math.inf
    coverage = math.sqrt((first[first > 0] ** 2 / stationary[first > 0]).sum() * stationary.max())
    reward_error = np.linalg.norm((policy * (model[1] - truth[1])).sum(1))
    largest = np.abs(truth[1]).max() / (1 - gamma)
    move_error = math.sqrt(size) * largest * np.linalg.norm(np.abs(model[0] - truth[0]).max(1))
    return float(coverage * (reward_error + gamma * move_error) / (1 - gamma))
