"""What a task of the study is, and two ways to build one.

A *set* is a module of this folder with ``TASKS``, a list of functions that each return a `Task`.
``python scripts/compare.py NAME`` runs the set in ``NAME.py``. To add a task, read only this file
and the examples in ``tuning.py``:

- A process with known tables is a `FiniteMDP` (`toy_text` makes one from Gymnasium, and
  `ICUSepsis` is one). Give it to `finite_task` with three (states, actions) tables: the logger, a
  near target and a far one. The truth is exact. ``shown`` hides part of the state.
- Anything else is a `Simulator`: functions on NumPy batches. Give it to `simulated_task` with
  three policies. The truth comes from rollouts. ``observe`` hides part of the state.

A policy takes a tensor of observations, (n, k). It gives (n, actions) probabilities or, if actions
are continuous, a `torch.distributions.Distribution` over (n, j) actions; a target may also give
those actions themselves. Let the simulator clip an action: the log keeps the one that was drawn.

The declarations are keywords of `evaluate`: ``gamma``, ``reward_range`` or ``return_range``, and
perhaps ``finite_horizon``. Several rivals ignore what follows a truncation. To be fair to them,
let episodes end, or declare a horizon, or log them until the discount is below about 0.01.
A set of four tasks keeps to the study's budget if a sample has at most about 100,000 rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pacrl_torch import Transitions
from pacrl_torch.domains.finite import FiniteMDP

Policy = Callable[[Tensor], Any]
NEGLIGIBLE_DISCOUNT = 1e-5


@dataclass(frozen=True, kw_only=True)
class Task:
    """Logs, two targets and their true values.

    Attributes:
        logs: from a number of episodes and a seed to transitions, episode by episode, with episode
            ids and action probabilities.
        sizes: two numbers of episodes, the smaller first.
        targets: the policies "near" and "far".
        truth: from "near", "far" or "logger" to that policy's value and its standard error.
        declarations: keywords for `evaluate`.
        states: how many there are, if an observation is a state's number.
        hidden: whether observations lack part of the state, so that no bound may rest on a model.
    """

    name: str
    logs: Callable[[int, int], Transitions]
    sizes: tuple[int, int]
    targets: Mapping[str, Policy]
    truth: Callable[[str], tuple[float, float]]
    declarations: Mapping[str, Any]
    states: int | None = None
    hidden: bool = False

    @property
    def gamma(self) -> float:
        return float(self.declarations["gamma"])

    @property
    def horizon(self) -> int | None:
        return self.declarations.get("finite_horizon")

    def return_range(self, step: int = 0) -> tuple[float, float]:
        """What the declarations allow the return from ``step`` on to be, had it ended or not."""
        if "return_range" in self.declarations:
            (low, high), scale = self.declarations["return_range"], 1.0
        else:
            low, high = self.declarations["reward_range"]
            left = math.inf if self.horizon is None else self.horizon - step
            scale = left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma)
        return min(low, 0) * scale, max(high, 0) * scale


def finite_task(
    name: str,
    process: FiniteMDP,
    *,
    logger: np.ndarray,
    near: np.ndarray,
    far: np.ndarray,
    sizes: tuple[int, int],
    length: int | None = None,
    shown: np.ndarray | None = None,
    **declarations: Any,
) -> Task:
    """A task on a tabular process, whose own policy and discount are ignored.

    Args:
        logger, near, far: probabilities, a row for each observation.
        length: where logged episodes are truncated; by default at the horizon, or never.
        shown: (states,) the number that is observed in each state; by default its own.
    """
    seen = np.arange(process.size) if shown is None else np.asarray(shown)
    tables = {"logger": logger, "near": near, "far": far}
    logging = process.replace(policy=logger[seen], first=process.first, shape=None)
    gamma, horizon = declarations["gamma"], declarations.get("finite_horizon")

    def logs(episodes: int, seed: int) -> Transitions:
        data = logging.sample(episodes, length or horizon, seed=seed)
        data.observations = torch.from_numpy(seen)[data.observations]
        data.next_observations = torch.from_numpy(seen)[data.next_observations]
        return data

    @cache
    def truth(policy: str) -> tuple[float, float]:
        table = tables[policy][seen]
        chain = gamma * np.einsum("sa,sat->st", table, process.transitions) * (1 - process.stop)
        values = rewards = (table * process.mean_rewards).sum(1)
        if horizon is None:
            values = np.linalg.solve(np.eye(process.size) - chain, rewards)
        for _ in range(1, horizon or 0):
            values = rewards + chain @ values
        return float(process.first @ values), 0.0

    return Task(
        name=name,
        logs=logs,
        sizes=sizes,
        targets={key: partial(_look_up, torch.tensor(tables[key])) for key in ("near", "far")},
        truth=truth,
        declarations=declarations,
        states=len(logger),
        hidden=shown is not None,
    )


def toy_text(name: str, **options: Any) -> FiniteMDP:
    """The tables of one of Gymnasium's toy-text environments, such as "FrozenLake-v1"."""
    env: Any = gymnasium.make(name, **options).unwrapped
    shape = (env.observation_space.n, env.action_space.n, env.observation_space.n)
    transitions, paid, stop = np.zeros(shape), np.zeros(shape), np.zeros(shape[0])
    for state, action in np.ndindex(shape[:2]):
        for probability, following, reward, ended in env.P[state][action]:
            transitions[state, action, following] += probability
            paid[state, action, following] += probability * reward
            stop[following] = max(stop[following], ended)
    rewards = np.divide(paid, transitions, out=paid, where=transitions > 0)
    return FiniteMDP(transitions, rewards, gamma=0.99, stop=stop, first=env.initial_state_distrib)


def epsilon_greedy(q_values: np.ndarray, epsilon: float) -> np.ndarray:
    """The table that takes the best action, or with probability ``epsilon`` any."""
    actions = q_values.shape[1]
    return (1 - epsilon) * np.eye(actions)[q_values.round(9).argmax(1)] + epsilon / actions


class Simulator(NamedTuple):
    """Dynamics on batches.

    Attributes:
        start: (n, generator) to (n, d) first states.
        step: (states, actions, generator) to next states, (n,) rewards and (n,) terminations.
        observe: states to (n, k) observations; by default the states themselves.
    """

    start: Callable[[int, np.random.Generator], np.ndarray]
    step: Callable[[np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, ...]]
    observe: Callable[[np.ndarray], np.ndarray] = np.asarray


def simulated_task(
    name: str,
    simulator: Simulator,
    *,
    logger: Policy,
    near: Policy,
    far: Policy,
    sizes: tuple[int, int],
    length: int | None = None,
    rollouts: int = 100_000,
    hidden: bool = False,
    **declarations: Any,
) -> Task:
    """A task whose truth is the mean of ``rollouts`` returns. ``length`` is as in `finite_task`."""
    policies = {"logger": logger, "near": near, "far": far}
    gamma, horizon = declarations["gamma"], declarations.get("finite_horizon")
    longest = horizon or (10**5 if gamma == 1 else math.ceil(math.log(NEGLIGIBLE_DISCOUNT, gamma)))

    def logs(episodes: int, seed: int) -> Transitions:
        steps = list(_walk(simulator, logger, episodes, length or longest, [seed, 0]))
        columns = {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}
        order = np.argsort(columns["episode_ids"], kind="stable")
        columns = {key: column[order] for key, column in columns.items()}
        last = np.diff(columns["episode_ids"], append=-1) != 0
        return Transitions(**columns, truncations=last & ~columns["terminations"])

    @cache
    def truth(policy: str) -> tuple[float, float]:
        returns = np.zeros(rollouts)
        for time, step in enumerate(_walk(simulator, policies[policy], rollouts, longest, [0, 1])):
            returns[step["episode_ids"]] += gamma**time * step["rewards"]
        return float(returns.mean()), float(returns.std() / math.sqrt(rollouts))

    return Task(
        name=name,
        logs=logs,
        sizes=sizes,
        targets={"near": near, "far": far},
        truth=truth,
        declarations=declarations,
        hidden=hidden,
    )


def draw(output: Any, generator: np.random.Generator) -> np.ndarray:
    """Actions from a policy's distribution over continuous ones, or else the output itself."""
    if not isinstance(output, Distribution):
        return np.asarray(output)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator.integers(2**62)))
        return output.sample().numpy()


def density(distribution: Distribution, actions: np.ndarray) -> np.ndarray:
    """(n,) the density of whole actions."""
    logarithms = distribution.log_prob(torch.from_numpy(actions))
    return logarithms.reshape(len(actions), -1).sum(1).double().exp().numpy()


def _look_up(table: Tensor, observations: Tensor) -> Tensor:
    return table[observations.reshape(-1).long()]


def _walk(
    simulator: Simulator, policy: Policy, count: int, length: int, seed: list[int]
) -> Iterator[dict[str, np.ndarray]]:
    """The fields of `Transitions` at each time, for the episodes that still run."""
    generator = np.random.default_rng(seed)
    episodes, states = np.arange(count), simulator.start(count, generator)
    for _ in range(length):
        observations = simulator.observe(states)
        output = policy(torch.from_numpy(observations))
        actions = probabilities = draw(output, generator)
        if isinstance(output, Distribution):
            probabilities = density(output, actions)
        elif actions.shape[1] > 1 and (actions >= 0).all() and np.allclose(actions.sum(1), 1):
            actions = (generator.random((len(states), 1)) > actions.cumsum(1)[:, :-1]).sum(1)
        following, rewards, ended = simulator.step(states, actions, generator)
        yield {
            "episode_ids": episodes,
            "observations": observations,
            "actions": actions,
            "action_probabilities": probabilities,
            "rewards": rewards,
            "next_observations": simulator.observe(following),
            "terminations": ended,
        }
        episodes, states = episodes[~ended], following[~ended]
        if not len(episodes):
            return
