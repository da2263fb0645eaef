"""The forms that candidates take, and how `select` draws and calls them."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl

select = partial(pacrl.select, gamma=0.9)


def test_every_form_of_candidate_gives_the_same_score(world):
    table, data = torch.tensor(world.tables[3]).float(), world.data
    module = torch.nn.Sequential(
        torch.nn.Embedding.from_pretrained(table, freeze=False),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.5),
    )
    pair = table[data.observations[:, 0]], table[data.next_observations[:, 0]]
    forms = [table, module, lambda s: table[s[:, 0]].numpy(), pair, np.stack(pair)]
    choice = select(forms, data)
    assert choice.scores.unique().numel() == 1 and not choice.failures
    assert module[2].training and not choice.scores.requires_grad


def test_broken_candidates_are_named_and_never_win(world):
    good = world.tables[0]
    candidates = {
        "nan": lambda s: torch.full((len(s), 3), torch.nan),
        "nan in one cell": np.where(np.arange(36).reshape(12, 3) == 7, np.nan, good),
        "infinite": good * np.inf,
        "narrow": good[:, :2],
        "wide": np.hstack([good, good]),
        "one row": lambda s: torch.zeros(1, 3),
        "raises": lambda s: 1 / 0,
        "diverged": good * 1e30,
        "good": good,
    }
    with pytest.warns(UserWarning, match="left out") as caught:
        choice = select(candidates, world.data)
    assert choice.name == "good" and list(choice.failures) == list(range(7)) == choice.ranking[2:]
    assert len(caught) == 7 and choice.scores[:7].isinf().all()
    assert "Left out raises: it raised ZeroDivisionError" in str(choice)
    assert json.loads(json.dumps(choice.to_dict(), allow_nan=False))["ranking"][-1]["score"] is None
    with pytest.raises(ValueError, match=r"No candidate.*NaN"):
        select([candidates["nan"]], world.data)


def test_truncation_is_on_request_and_returns_the_truncated_function(world):
    wild = world.tables[2].copy()
    wild[0, 0] = -1e6
    candidates, declared = [lambda s: wild[s[:, 0]]], {"reward_range": (0, 1)}
    assert select(candidates, world.data, **declared).candidate is candidates[0]
    choice = select(candidates, world.data, truncate=True, **declared)
    assert np.array_equal(choice.candidate(world.domain.states), wild.clip(0, 10))
    assert choice.scores[0] == pytest.approx(world.error(wild.clip(0, 10)), rel=0.3)


def test_an_endless_stream_stops_at_its_budget(world):
    stream = itertools.cycle(world.tables)
    choice = select(stream, world.data, max_candidates=8)
    assert choice.index == world.best and len(choice.scores) == 8
    assert next(stream) is world.tables[3]  # nothing was drawn beyond the budget
    assert choice.parts["penalty"][7] > choice.parts["penalty"][2] > 0
    assert len(select(stream, world.data, time_budget=0).scores) == 1
    with pytest.raises(ValueError, match="max_candidates"):
        select(stream, world.data[:10])


def test_each_distinct_state_is_evaluated_once(world):
    seen = []

    def candidate(states):
        seen.append(len(states))
        return world.tables[0][states[:, 0]]

    select([candidate], world.data)
    assert seen == [12]


@pytest.mark.parametrize("fixed", [False, True])
def test_many_batches_give_the_td_error_of_the_formula(fixed):
    generator = np.random.default_rng(0)
    states, actions = generator.normal(size=(400, 1)), generator.integers(8000, size=300)
    before, after = states[generator.integers(400, size=(2, 300))]
    after[1:] = after[0] if fixed else after[1:]  # no row then leads into most batches
    data = pacrl.Transitions(
        observations=before, next_observations=after, actions=actions, rewards=np.ones(300)
    )
    slopes, policy = generator.normal(size=8000), actions[::-1].copy() if fixed else None
    choice = select([lambda s: s.numpy() * slopes], data, policy=policy, selector="td_error")
    tails = after[:, 0] * slopes[policy] if fixed else (after * slopes).max(1)
    expected = np.mean((1 + 0.9 * tails - before[:, 0] * slopes[actions]) ** 2)
    assert choice.scores[0] == pytest.approx(expected)


def test_each_candidate_may_have_its_own_policy(world):
    odds = np.random.default_rng(0).dirichlet([1, 1, 1], (2, 12))
    tables = [world.domain.replace(policy=each).q_values for each in odds]
    policies = [lambda states, each=each: each[states[:, 0]] for each in odds]
    own = select(zip(tables, policies, strict=True), world.data).scores
    swapped = select(tables, world.data, policy=policies[::-1]).scores
    assert own.max() < 0.002
    assert swapped[0] == pytest.approx(world.error(tables[0], odds[1]), rel=0.3)
    named = dict(zip("ab", tables, strict=True))
    by_name = select(named, world.data, policy={"b": policies[1], "a": policies[0]})
    assert torch.equal(by_name.scores, own)
