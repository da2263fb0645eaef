import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.experiments.selection.exploring import Exploring
from studies.selection.worlds import GustyCar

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


def test_it_escapes_the_td_errors_preference_for_flat_functions():
    domain = worlds.ring(6, forward=0.5, reward_noise=0)
    data = domain.sample(500, 4, seed=0)
    shrunk = [0.75 * domain.values + 0.25 * domain.values.mean(), domain.values]
    assert select(shrunk, data, selector="td_error").index == 0
    assert select(shrunk, data).index == 1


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


@pytest.mark.parametrize("wind", [0.0, 0.005])
def test_the_score_is_the_td_error_only_where_dynamics_are_deterministic(wind):
    behaviour = Exploring(GustyCar(wind=wind))
    training, data = (behaviour.sample(150, 20, seed=seed) for seed in (0, 1))
    features = behaviour.features()
    fits = [pacrl.fitted_q_iteration(training, features, gamma=0.9, iterations=k) for k in (3, 30)]
    choice = select(fits, data)
    ratio = choice.scores[1] / choice.parts["td_error"][1]
    assert choice.deterministic == (wind == 0)
    assert ratio == pytest.approx(1, abs=0.03) if wind == 0 else ratio < 0.8


def test_reward_noise_is_not_error_under_deterministic_dynamics():
    domain = worlds.grid(5, slip=0, reward_noise=0.4, first="uniform")
    optimal = domain.optimal_q_values()
    tables = [lambda s, shift=shift: optimal[domain.index(s)] + shift for shift in (0, 2)]
    choice = select(tables, domain.sample(400, 10, seed=0))
    assert choice.deterministic and choice.parts["td_error"][0] > 0.05
    assert choice.scores.tolist() == pytest.approx([0, 0.04], abs=0.005)


def test_a_jump_in_the_reward_is_not_taken_for_its_noise():
    states = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    rewards = 1.0 * (states.sum(1) > 0)
    data = pacrl.Transitions(
        observations=states,
        next_observations=0.9 * states,
        rewards=rewards,
        episode_ids=range(2000),
    )
    choice = select([(rewards + 0.1, 0 * rewards)], data)
    assert choice.deterministic and choice.scores[0] == pytest.approx(0.01, rel=1e-3)


def test_terminations_stop_the_backup_and_truncations_do_not():
    rows = {"observations": [0] * 12, "next_observations": [0] * 12, "rewards": [1.0] * 12}
    tables = [[1.0], [10.0]]
    assert select(tables, pacrl.Transitions(**rows, terminations=[1] * 12)).index == 0
    assert select(tables, pacrl.Transitions(**rows, truncations=[1] * 12)).index == 1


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


@pytest.mark.parametrize(("slip", "hazard"), [(0.1, 0.0), (0.0, 0.05)])
def test_rare_chance_in_smooth_dynamics_is_noise_not_error(slip, hazard):
    generator = np.random.default_rng(0)
    states, draws = generator.random(6000), generator.random(6000)
    data = pacrl.Transitions(
        observations=states,
        next_observations=states + np.where(draws < slip, -0.3, 0.1),
        rewards=states,
        terminations=draws < hazard,
        episode_ids=np.arange(6000),
    )
    shifts, mean_step = np.array([0.0, 3.0, 6.0, 9.0]), 0.1 - 0.4 * slip
    choice = select([lambda x, shift=shift: 10 * x + shift for shift in shifts], data)
    values = 10 * states[:, None] + shifts
    gaps = states[:, None] + 0.9 * (1 - hazard) * (values + 10 * mean_step) - values
    np.testing.assert_allclose(choice.scores, (gaps**2).mean(0), atol=0.03, rtol=0.15)


@pytest.mark.parametrize("last", ["logged", "repeated", "reset"])
def test_an_ending_that_the_state_decides_is_error_not_noise(last):
    generator = np.random.default_rng(0)
    states = generator.uniform(-1, 1, (6000, 4))
    following = states + 0.1 * np.roll(states, 1, axis=1)
    ended = np.abs(following[:, 0] + following[:, 1] * following[:, 2]) > 0.95  # no box
    stored = {"logged": following, "repeated": states, "reset": 0.01 * states[::-1]}[last]
    data = pacrl.Transitions(
        observations=states,
        next_observations=np.where(ended[:, None], stored, following),
        rewards=np.ones(6000),
        terminations=ended,
        episode_ids=np.arange(6000),
    )
    levels = np.array([5.0, 10.0])
    choice = select([lambda x, level=level: 0 * x[:, 0] + level for level in levels], data)
    gaps = 1 + 0.9 * ~ended[:, None] * levels - levels
    np.testing.assert_allclose(choice.scores, (gaps**2).mean(0), rtol=0.05)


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


def test_the_summary_leads_with_the_pick_and_names_the_call_for_deployment(world):
    answer, details = str(select(world.tables, world.data)).split("\n\n")
    assert answer.startswith("Picked candidate 2, of 5") and "use select_policy" in answer
    assert "\nAssumes:\n  - " in details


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
