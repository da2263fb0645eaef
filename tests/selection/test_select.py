from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl

select = partial(pacrl.select, gamma=0.9)


def rebuilt(data, **changes):
    names = ("observations", "actions", "rewards", "next_observations", "episode_ids")
    return pacrl.Transitions(**{name: getattr(data, name) for name in names} | changes)


def test_scores_estimate_the_exact_bellman_errors(world):
    choice = select(world.tables, world.data)
    truth = torch.tensor([world.error(table) for table in world.tables])
    assert choice.ranking == truth.argsort().tolist()
    assert ((choice.scores - truth).abs() < 4 * choice.standard_errors + 5e-4).all()
    assert choice.tied == [world.best] and not choice.deterministic
    assert torch.allclose(
        choice.scores, choice.parts["distance"] + choice.parts["regression_error"]
    )


def test_a_fixed_policy_changes_the_operator(world):
    odds = np.random.default_rng(0).dirichlet([1, 1, 1], 12)
    tables = [world.domain.optimal_q_values(), world.domain.replace(policy=odds).q_values]
    choice = select(tables, world.data, policy=lambda states: odds[states[:, 0]])
    assert (choice.index, select(tables, world.data).index) == (1, 0)
    assert choice.scores[0] == pytest.approx(world.error(tables[0], odds), rel=0.2)
    greedy = tables[0].argmax(1)[world.data.next_observations[:, 0]]
    as_policy = select(tables[:1], world.data, policy=greedy).scores
    assert torch.allclose(as_policy, select(tables[:1], world.data).scores)


def test_a_regressor_that_predicts_nothing_cannot_hide_error(world):
    choice = select(world.tables, world.data, regressor=pacrl.Ridge(penalty=1e15))
    assert choice.parts["distance"].max() < 1e-12 and choice.index == world.best
    assert choice.scores[0] == pytest.approx(world.error(world.tables[0]), rel=0.15)


def test_standard_errors_match_the_spread_over_data_sets(world):
    runs = [select(world.tables, world.domain.sample(60, 10, seed=s)) for s in range(40)]
    scores = torch.stack([run.scores for run in runs])
    stated = torch.stack([run.standard_errors for run in runs]).mean(0)
    gaps = torch.stack([run.gap_errors for run in runs]).mean(0)
    rest = [0, 1, 3, 4]
    for ratio in (stated / scores.std(0), gaps / (scores - scores[:, 2:3]).std(0)):
        assert ((ratio[rest] > 0.7) & (ratio[rest] < 1.7)).all()


def test_leaders_that_the_data_cannot_separate_are_reported(world):
    optimal = world.domain.optimal_q_values()
    tables = {"above": optimal + 0.02, "below": optimal - 0.02, "far": world.tables[0]}
    choice = select(tables, world.data)
    assert sorted(choice.tied) == [0, 1] and choice.tied[0] == choice.index
    assert "cannot tell the pick from" in str(choice)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.permutations([0, 1, 2, 3, 4, 2, 0]))
def test_order_and_copies_change_nothing(world, order):
    data = world.data[:500]
    plain, mixed = select(world.tables, data), select([world.tables[k] for k in order], data)
    assert torch.equal(mixed.scores, plain.scores[order])
    assert order[mixed.index] == plain.index


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scores_follow_the_scale_of_rewards(world, scale):
    data = rebuilt(world.data, rewards=scale * world.data.rewards)
    scaled = select([scale * table for table in world.tables], data).scores
    assert torch.allclose(scaled / scale**2, select(world.tables, world.data).scores, rtol=1e-3)


@pytest.mark.parametrize("layout", ["one run", "shuffled", "images"])
def test_other_layouts_of_data(world, layout):
    data, tables = world.domain.sample(1, 3000, seed=0), world.tables
    if layout == "shuffled":
        data = rebuilt(data, episode_ids=None)[np.random.default_rng(0).permutation(3000)]
    if layout == "images":
        before, after = data.observations[:, 0], data.next_observations[:, 0]
        images = np.random.default_rng(0).integers(256, size=(12, 24, 24), dtype=np.uint8)
        tables = [(table[before], table[after]) for table in tables]
        data = rebuilt(data, observations=images[before], next_observations=images[after])
    choice = select(tables, data)
    assert choice.index == world.best and (choice.standard_errors > 0).all()


def test_other_regressors_find_the_best(world):
    learn = partial(pacrl.fitted_q_iteration, features=pacrl.OneHot(12), iterations=1)
    own = pacrl.LearnerRegressor(learn)
    for regressor in (own, [own] * 5, pacrl.NearestNeighbours(), pacrl.PosteriorRegressor()):
        choice = select(world.tables, world.data, regressor=regressor)
        assert choice.index == world.best
        assert choice.scores[0] == pytest.approx(world.error(world.tables[0]), rel=0.15)


def test_a_scikit_learn_regressor_plugs_in(world):
    tree = pytest.importorskip("sklearn.tree").DecisionTreeRegressor(random_state=0)
    assert select(world.tables, world.data, regressor=tree).index == world.best
    assert not hasattr(tree, "tree_")


def test_hold_out_keeps_episodes_whole(world):
    training, held = pacrl.hold_out(world.data, fraction=0.25)
    assert (len(training), len(held)) == (3000, 1000)
    assert not torch.isin(training.episode_ids, held.episode_ids).any()
    parts = pacrl.hold_out(world.domain.sample(1, 2000, seed=0))
    assert [select(world.tables, part).index for part in parts] == [world.best] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma"),
        ({"delta": 0}, "delta"),
        ({"selector": "best"}, "bermin, td_error"),
        ({"penalty": "none"}, "uniform"),
        ({"penalty": "paper", "slack": 0}, "slack"),
        ({"penalty": "paper", "selector": "bvft"}, "belong to BERMIN"),
        ({"selector": "bvft", "regressor": pacrl.Ridge()}, "no regressor"),
        ({"folds": 1}, "folds"),
        ({"training": "logs.csv"}, "training must be Transitions"),
        ({"policy": [abs]}, "no function for candidate 1"),
        ({"truncate": True}, "reward_range"),
        ({"reward_range": (0, 0.1)}, "outside reward_range"),
        ({"regressor": "ridge"}, "fit"),
        ({"regressor": [pacrl.Ridge()]}, "lists 1 for 5"),
        ({"policy": lambda s: torch.ones(len(s), 3)}, "add up to 1"),
        ({"policy": lambda s: torch.full((len(s),), 0.5)}, "whole numbers"),
        ({"max_candidates": 10**6}, "at most 1,000"),
        ({"candidates": []}, "none was given"),
        ({"candidates": abs}, "list"),
        ({"data": "logs.csv"}, "Transitions"),
    ],
)
def test_bad_input_is_named(world, options, message):
    with pytest.raises(ValueError, match=message):
        select(**{"candidates": world.tables, "data": world.data} | options)


def test_unsuitable_data_is_refused(world):
    with pytest.raises(ValueError, match="or number discrete actions"):
        select(world.tables, rebuilt(world.data, actions=world.data.rewards))
    with pytest.raises(ValueError, match="no actions"):
        select(world.tables, rebuilt(world.data, actions=None))
    with pytest.raises(ValueError, match="at least 10"):
        select(world.tables, world.data[:5])


@pytest.mark.parametrize("options", [{}, {"folds": 50}, {"penalty": "paper"}, {"selector": "sbv"}])
def test_more_actions_than_rows(options):
    generator = np.random.default_rng(0)
    data = pacrl.Transitions(
        observations=generator.normal(size=(13, 4)),
        next_observations=generator.normal(size=(13, 4)),
        actions=generator.integers(1000, size=13),
        rewards=np.ones(13),
    )
    flat = [np.full((2, 13, 1000), level) for level in (10.0, 40.0)]
    choice = select(flat, data, **options)
    assert choice.index == 0 and choice.scores.isfinite().all()


def test_the_summary_leads_with_the_pick_and_names_the_call_for_deployment(world):
    answer, details = str(select(world.tables, world.data)).split("\n\n")
    assert answer.startswith("Picked candidate 2, of 5") and "use select_policy" in answer
    assert "\nAssumes:\n  - " in details


def test_training_rows_sharpen_the_scores(world):
    truth = torch.tensor([world.error(table) for table in world.tables])
    misses = torch.zeros(2)
    for seed in range(1, 9):
        held = world.domain.sample(30, 10, seed=seed)
        for k, training in enumerate((None, world.data)):
            misses[k] += (select(world.tables, held, training=training).scores - truth).abs().sum()
    assert misses[1] < 0.6 * misses[0]


def test_training_rows_do_not_let_a_candidate_that_memorised_them_win(world):
    training = world.domain.sample(4, 10, seed=1)
    memorised = pacrl.lspi(training, pacrl.OneHot(12), gamma=0.9)(world.domain.states).numpy()
    tables = [memorised, world.tables[2]]
    assert world.error(memorised) > 1.3 * world.error(tables[1])
    many_copies = rebuilt(training, episode_ids=None)[np.arange(20_000) % len(training)]
    choice = select(tables, world.data, training=many_copies)
    assert choice.index == 1 and choice.parts["training_shift"][0] < 0
    assert abs(choice.scores[0] - world.error(memorised)) < 4 * choice.standard_errors[0]


def test_training_rows_that_cannot_serve_are_refused(world):
    data, table = world.data[:100], world.tables[0]
    pair = table[data.observations[:, 0]], table[data.next_observations[:, 0]]
    for options, message in [
        ({"candidates": [pair]}, "precomputed"),
        ({"selector": "bvft"}, "Only SBV"),
        ({"policy": data.actions}, "must be a function"),
        ({"training": rebuilt(data, actions=None)}, "Load them alike"),
    ]:
        with pytest.raises(ValueError, match=message):
            select(**{"candidates": [table], "data": data, "training": data} | options)


def test_a_regressor_that_shrinks_cannot_hide_error(world):
    choice = select(world.tables[:1], world.data, regressor=pacrl.ValueRidge(penalty=4000))
    assert choice.scores[0] == pytest.approx(world.error(world.tables[0]), rel=0.08)
