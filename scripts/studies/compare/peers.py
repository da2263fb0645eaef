"""SCOPE-RL and d3rlpy. This file imports nothing of ours, so that their interpreter can run it.

It reads one job a line, as [function, file of arrays, options], and answers with a line of JSON.
Networks, rates and batch sizes are the authors' defaults. Each departure helps the rival:

- States are standardised or one-hot, with the step if there is a horizon.
- FQE bootstraps through truncations, and from a draw of the target's action, not its likeliest.
- FQE's minibatches are drawn by one NumPy call and its Adam is fused, which only makes it faster.
- DICE is told the discount. A continuous target with a density gets exact ratios, not a kernel's.
- SCOPE-RL needs episodes of one length. They are padded with ratios of 1 and values of 0.
"""

import json
import sys
import time
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Arrays = dict[str, np.ndarray]
WEIGHTED = (
    "TrajectoryWiseImportanceSampling",
    "PerDecisionImportanceSampling",
    "SelfNormalizedTIS",
    "SelfNormalizedPDIS",
)
WITH_VALUES = ("DirectMethod", "DoublyRobust", "SelfNormalizedDR")
MARGINAL = (
    *(f"State{of}Marginal{kind}" for of in ("", "Action") for kind in ("IS", "SNIS", "DR", "SNDR")),
    "DoubleReinforcementLearning",
)
HIDDEN = 100  # the width of SCOPE-RL's networks


def importance_sampling(logs: Arrays) -> dict[str, float]:
    """SCOPE-RL's estimators that need no network."""
    nothing = np.zeros(len(logs["rewards"]))
    return _estimates(WEIGHTED, _two_actions(logs, nothing, nothing))


def scope_rl(logs: Arrays, *, steps: int, dice_steps: int) -> dict[str, float]:
    """Those that need its FQE. The time runs to the bootstrap intervals of the basic seven."""
    from d3rlpy.models import VectorEncoderFactory
    from scope_rl.ope import discrete

    start = time.process_time()
    encoder = VectorEncoderFactory(hidden_units=[HIDDEN])
    inputs = _two_actions(logs, *_fqe(logs, steps, learning_rate=1e-4, encoder_factory=encoder))
    for name in WEIGHTED + WITH_VALUES:
        getattr(discrete, name)().estimate_interval(
            **inputs, n_bootstrap_samples=100, random_state=0
        )
    found = {"seconds": time.process_time() - start} | _estimates(WITH_VALUES, inputs)
    if dice_steps and logs["steps"].any():  # a bandit's marginal weights are its ratios
        found |= _estimates(MARGINAL, inputs | _dice(logs, dice_steps) | {"n_step_pdis": 0})
    return found


def d3rlpy_fqe(logs: Arrays, *, steps: int, learning_rate: float) -> dict[str, float]:
    """The mean value of first states, by d3rlpy's default network."""
    values = _fqe(logs, steps, learning_rate=learning_rate)[1]
    return {"FQE": float(values[logs["steps"] == 0].mean())}


def given_values(logs: Arrays) -> dict[str, float]:
    """SCOPE-RL's estimators on given action values and marginal weights, with every action."""
    count = logs["choices"].shape[1]
    inputs = {
        "step_per_trajectory": _length(logs),
        "gamma": float(logs["gamma"]),
        "action": _pad(logs, logs["actions"], 0),
        "reward": _pad(logs, logs["rewards"], 0),
        "pscore": _pad(logs, logs["logged"], 1),
        "evaluation_policy_action_dist": _pad(logs, logs["choices"], np.eye(count)[0]),
        "state_action_value_prediction": _pad(logs, logs["q_values"], 0),
        "initial_state_value_prediction": (logs["choices"] * logs["q_values"]).sum(1)[
            logs["steps"] == 0
        ],
        "state_action_marginal_importance_weight": _pad(logs, logs["marginal"], 0),
        "n_step_pdis": 0,
    }
    marginal = ("StateActionMarginalIS", "StateActionMarginalDR")
    return _estimates(WEIGHTED + WITH_VALUES + marginal, inputs)


def _estimates(names: tuple[str, ...], inputs: dict[str, Any]) -> dict[str, float]:
    from scope_rl.ope import discrete

    return {
        name: float(getattr(discrete, name)().estimate_policy_value(**inputs)) for name in names
    }


def _length(logs: Arrays) -> int:
    """With two spare steps, since the marginal estimators swap the last two next values."""
    return int(logs["steps"].max()) + 3


def _pad(logs: Arrays, values: np.ndarray, fill: Any) -> np.ndarray:
    length = _length(logs)
    padded = np.full(((logs["episodes"][-1] + 1) * length, *values.shape[1:]), fill, values.dtype)
    padded[logs["episodes"] * length + logs["steps"]] = values
    return padded


def _two_actions(logs: Arrays, q_values: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    """The estimators' inputs for two actions, the logged one and all others.

    They read only each step's ratio, action value and state value, which this keeps exactly.
    """
    ratios = logs["ratios"]
    logged = 0.99 / np.maximum(ratios, 1)
    target = logged * ratios
    table = np.column_stack([q_values, (values - target * q_values) / (1 - target)])
    rewards = _pad(logs, logs["rewards"], 0)
    return {
        "step_per_trajectory": _length(logs),
        "gamma": float(logs["gamma"]),
        "action": np.zeros(len(rewards), dtype=int),
        "reward": rewards,
        "pscore": _pad(logs, logged, 1),
        "evaluation_policy_action_dist": _pad(logs, np.column_stack([target, 1 - target]), (1, 0)),
        "state_action_value_prediction": _pad(logs, table, 0),
        "initial_state_value_prediction": values[logs["steps"] == 0],
    }


def _inputs(logs: Arrays, rows: np.ndarray, after: bool = False) -> np.ndarray:
    """What a network sees of some rows' states, or of their successors."""
    seen = logs["next_observations" if after else "observations"][rows]
    if logs["states"]:
        codes, seen = seen[:, 0], np.zeros((len(seen), logs["states"]), np.float32)
        seen[np.arange(len(codes)), codes] = 1
    if logs["horizon"]:
        seen = np.column_stack([seen, (logs["steps"][rows] + after) / logs["horizon"]])
    return seen.astype(np.float32, copy=False)


def _fqe(logs: Arrays, steps: int, **config: Any) -> tuple[np.ndarray, np.ndarray]:
    """The fitted values of each row's action, and of its state under the target."""
    import d3rlpy

    d3rlpy.seed(0)
    generator, count = np.random.default_rng(0), len(logs["rewards"])
    discrete = logs["choices"].ndim == 2
    actions = logs["actions"].reshape(count, -1).astype(np.float32)
    drawn = np.zeros(0)  # the target's actions in the present minibatch
    target = SimpleNamespace(
        impl=SimpleNamespace(predict_best_action=lambda _: torch.tensor(drawn))
    )
    kind = d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE
    fqe = kind(algo=target, config=d3rlpy.ope.FQEConfig(gamma=float(logs["gamma"]), **config))
    fqe.create_impl(_inputs(logs, np.arange(1)).shape[1:], logs["choices"].shape[-1])
    fqe.impl.modules.optim.optim.param_groups[0]["fused"] = True
    for rows in generator.integers(count, size=(steps, fqe.batch_size)):
        choices = logs["next_choices"][rows]
        if discrete:
            drawn = (generator.random((len(rows), 1)) > choices.cumsum(1)[:, :-1]).sum(1)
        else:
            drawn = choices[:, generator.integers(choices.shape[1])].astype(np.float32)
        batch = SimpleNamespace(
            observations=torch.from_numpy(_inputs(logs, rows)),
            actions=torch.from_numpy(actions[rows]),
            rewards=torch.from_numpy(logs["rewards"][rows, None]).float(),
            next_observations=torch.from_numpy(_inputs(logs, rows, after=True)),
            terminals=torch.from_numpy(logs["ended"][rows, None]).float(),
            intervals=1,
        )
        fqe.impl.update(batch, fqe.grad_step)
        fqe.set_grad_step(fqe.grad_step + 1)
    q_values, values = np.zeros(count), np.zeros(count)
    for rows in np.array_split(np.arange(count), count // 4096 + 1):
        states, choices = _inputs(logs, rows), logs["choices"][rows]
        q_values[rows] = fqe.predict_value(states, logs["actions"][rows])
        if discrete:
            table = fqe.impl.modules.q_funcs[0](torch.from_numpy(states)).q_value.detach().numpy()
            values[rows] = (choices * table).sum(1)
        else:
            values[rows] = np.mean(
                [fqe.predict_value(states, a) for a in choices.swapaxes(0, 1)], 0
            )
    return q_values, values


def _dice(logs: Arrays, steps: int) -> Arrays:
    """Marginal weights of states and of pairs, by SCOPE-RL's default, BestDICE."""
    from scope_rl.ope import weight_value_learning as learners
    from scope_rl.ope.weight_value_learning import function as networks

    # Padded one-hot states would not fit in memory: a network gets a row's number, and looks it up.
    def look_up(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        rows = arguments[0].numpy()[:, 0].astype(int)
        return torch.from_numpy(_inputs(logs, rows) * (rows >= 0)[:, None]), *arguments[1:]

    def network(kind: Any, **options: Any) -> Any:
        built = kind(state_dim=_inputs(logs, np.arange(1)).shape[1], hidden_dim=HIDDEN, **options)
        built.register_forward_pre_hook(look_up)
        return built

    numbers = np.arange(len(logs["rewards"]), dtype=float)[:, None]
    count, reverse = logs["choices"].shape[-1], {"enable_gradient_reversal": True}
    inputs = {
        "step_per_trajectory": _length(logs),
        "state": _pad(logs, numbers, -1),
        "action": _pad(logs, logs["actions"], 0),
        "reward": _pad(logs, logs["rewards"], 0),
    }
    shape: dict[str, Any] = {"n_actions": count, "device": "cpu"}
    if logs["choices"].ndim == 2:
        kind, choices = "Discrete", logs["choices"].astype(np.float32)
        inputs["evaluation_policy_action_dist"] = _pad(logs, choices, np.eye(count)[0])
        inputs["pscore"] = _pad(logs, logs["logged"], 1)
    else:
        kind, shape = "Continuous", {"action_dim": count}
        inputs["evaluation_policy_action"] = _pad(logs, logs["choices"][:, 0], 0)
        inputs["pscore"] = _pad(logs, logs["logged"][:, None].repeat(count, 1) ** (1 / count), 1)
    common = {"gamma": float(logs["gamma"]), "device": "cpu"}
    of_pairs = getattr(learners, f"{kind}DiceStateActionWightValueLearning")(
        q_function=network(getattr(networks, f"{kind}QFunction"), **shape),
        w_function=network(
            getattr(networks, f"{kind}StateActionWeightFunction"), **shape, **reverse
        ),
        **common,
    )
    of_states = getattr(learners, f"{kind}DiceStateWightValueLearning")(
        v_function=network(networks.VFunction),
        w_function=network(networks.StateWeightFunction, **reverse),
        **common,
    )
    for learner in (of_pairs, of_states):
        learner.fit(**inputs, n_steps=steps, n_steps_per_epoch=steps, random_state=0)
    parts = np.array_split(np.arange(len(numbers)), len(numbers) // 4096 + 1)
    pairs = [of_pairs.predict_weight(numbers[rows], logs["actions"][rows]) for rows in parts]
    states = [of_states.predict_weight(numbers[rows]) for rows in parts]
    return {
        f"{name}_marginal_importance_weight": _pad(logs, np.concatenate(weights).ravel(), 1)
        for name, weights in (("state_action", pairs), ("state", states))
    }


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    for line in sys.stdin:
        job, path, options = json.loads(line)
        with redirect_stdout(sys.stderr):
            answer = globals()[job](dict(np.load(path)), **options)
        print(json.dumps(answer), flush=True)
