"""Time-limited tasks on the command line."""

import json
import sys

import pytest

from pacrl_torch.domains.gym import GymEpisodes
from pacrl_torch.domains.logs import LogFiles
from pacrl_torch.experiments.cli import main

# No pole falls within three steps, so each episode earns 3.
POLE = ["domain=gym", "domain.options={max_episode_steps:3}", "domain.episodes=300"]
LOGS = ["domain=logs", "domain.path=logs.csv"]


@pytest.mark.parametrize(
    "arguments",
    [
        [*POLE, "domain.finite_horizon=auto"],
        ["domain=gym", "domain.episodes=300", "domain.finite_horizon=3"],
        [*LOGS, "domain.finite_horizon=3"],
    ],
)
def test_three_steps_of_reward_1_are_worth_3(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{row // 3},0,1,0,0,{int(row % 3 == 2)}\n" for row in range(900))
    (tmp_path / "logs.csv").write_text("episode,obs,reward,next_obs,terminated,truncated\n" + rows)
    declared = ["domain.gamma=1", "domain.reward_range=[0,1]", "hydra.run.dir=run"]
    monkeypatch.setattr(sys, "argv", ["pacrl-train", *arguments, *declared])
    main()
    result = json.loads((tmp_path / "run" / "result.json").read_text("utf-8"))
    low, high = result["certificate"]["policy_value"]
    assert 2.5 < low <= 3 <= high
    assert result["estimate"] == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(("limit", "offered"), [(3, True), (500, False)])
def test_the_option_is_offered_where_episodes_reach_the_limit(limit, offered):
    poles = GymEpisodes(id="CartPole-v1", options={"max_episode_steps": limit}, episodes=5, gamma=1)
    assert ("domain.finite_horizon=auto" in poles.describe(poles.load())) == offered


def test_auto_needs_an_environment_with_a_limit():
    with pytest.raises(ValueError, match="Blackjack-v1 has no time limit"):
        GymEpisodes(id="Blackjack-v1", gamma=1, finite_horizon="auto")


def test_a_mixing_time_in_steps_declares_its_square_as_the_forgetting_time():
    declared = LogFiles(path="a.csv", gamma=0.9, mixing_time=5)
    assert declared.forgetting_time == 25
    with pytest.raises(ValueError, match="not both"):
        LogFiles(path="a.csv", gamma=0.9, mixing_time=5, forgetting_time=5)
