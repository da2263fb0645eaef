"""Theorem 3's bound on the error of a policy's value in a learnt model."""

import math

import numpy as np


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
