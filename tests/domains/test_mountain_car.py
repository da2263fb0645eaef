import gymnasium
import numpy as np
import pytest

from pacrl_torch.domains.mountain_car import LONGEST_EPISODE, MountainCar


@pytest.mark.parametrize(("task", "force"), [("original", 0.001), ("doubled_force", 0.002)])
def test_dynamics_are_gymnasiums(task, force):
    car, generator = MountainCar(task=task), np.random.default_rng(0)
    states, actions = car.uniform_states(2000, generator), generator.integers(3, size=2000)
    step = car.step(states, actions, generator)
    reference = gymnasium.make("MountainCar-v0").unwrapped
    reference.force = force
    for state, action, following, ended in zip(states, actions, step[0], step[2], strict=True):
        reference.state = state
        assert reference.step(int(action))[2] == ended
        assert np.allclose(reference.state, following, rtol=0, atol=1e-12)
    assert step.terminations.any()
    assert (step.next_states[:, 0] == -1.2).any()


def test_policy_solves_gymnasiums_task():
    """Gymnasium calls the task solved at a mean of 110 steps."""
    car, generator = MountainCar(task="original"), np.random.default_rng(0)
    starts = np.column_stack([np.linspace(-0.6, -0.4, 100), np.zeros(100)])
    assert sum(len(running) for running, *_ in car.walk(starts, None, generator)) / 100 < 110


@pytest.mark.parametrize("task", ["original", "doubled_force"])
def test_first_states_follow_the_visitation_of_whole_episodes(task):
    car, generator = MountainCar(task=task), np.random.default_rng(0)
    walk = car.walk(car.uniform_states(10_000, generator), None, generator)
    visited = [states for _, states, _, _ in walk]
    assert len(visited) < LONGEST_EPISODE
    shares = [
        np.histogram2d(*states.T, bins=3, range=np.stack([car.low, car.high], 1))[0] / len(states)
        for states in (np.concatenate(visited), car.start(10_000, generator))
    ]
    assert shares[0] == pytest.approx(shares[1], abs=0.015)


def test_the_goal_pays_for_staying_there():
    near_goal = [[0.49, 0.07], [0.40, 0.07]]
    assert MountainCar(task="original").true_values(near_goal).tolist() == pytest.approx([10, 9])
    altitude = (1 + np.sin(3 * 0.56)) / 2
    value = MountainCar(task="altitude").true_values(near_goal)[0]
    assert value == pytest.approx(10 * (1 - altitude))


def test_a_mistyped_task_is_refused():
    with pytest.raises(ValueError, match="doubled_force"):
        MountainCar(task="double")
