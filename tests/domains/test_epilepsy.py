from pathlib import Path

import numpy as np
import pytest

from pacrl_torch.domains.epilepsy import EpilepsySurrogate
from pacrl_torch.domains.epilepsy_recorded import RecordedEpilepsy

RECORDINGS = Path(__file__).parents[2].parent / "shared" / "data" / "neurostim"
# Rate in Hz, share of steps in seizure and mean seizure length of the recorded model.
TABLE = [(0, 0.214, 316), (1, 0.125, 141), (2, 0.114, 97)]


@pytest.mark.parametrize(("rate", "share", "duration"), TABLE)
def test_surrogate_matches_the_table(rate, share, duration):
    measured = EpilepsySurrogate(rate=rate).seizure_statistics(steps=5000, burn_in=3000, seed=1)
    assert measured[0] == pytest.approx(share, abs=0.03)
    assert measured[1] == pytest.approx(duration, rel=0.25)


@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are not beside the repository")
def test_recorded_model_matches_the_table():
    rate, share, duration = TABLE[1]
    model = RecordedEpilepsy(RECORDINGS, rate=rate)
    measured = model.seizure_statistics(chains=50, steps=4000, burn_in=1000)
    assert measured[0] == pytest.approx(share, abs=0.03)
    assert measured[1] == pytest.approx(duration, rel=0.25)


@pytest.mark.parametrize("rate", range(6))
def test_a_second_holds_rate_pulses(rate):
    states = np.column_stack([np.zeros((5, 4)), np.arange(5)])
    assert EpilepsySurrogate(rate=rate).act(states, np.random.default_rng(0)).sum() == rate


def test_the_burn_in_is_declared():
    assert "burn-in" in EpilepsySurrogate().assumptions[0]


@pytest.fixture
def folder(tmp_path):
    """Three made-up points, of which the last is a seizure."""
    np.savetxt(tmp_path / "test_features.dat", [[0, 0], [1, 0], [1, 1]])
    np.savetxt(tmp_path / "test_labels.dat", [[1, 1, 2], [1, 1, 2], [1, 1, 3]])
    np.savetxt(tmp_path / "test_stimulation.dat", [[0, 1]])
    return tmp_path


def test_recorded_step_by_hand(folder):
    states = np.array([[0.1, 0, 0], [0.9, 0.1, 1], [1, 0.9, 4]])
    step = RecordedEpilepsy(folder).step(states, np.array([1, 1, 0]), np.random.default_rng(0))
    expected = [[1.1, 0.02, 1], [0.9, 1.12, 2], [0, -0.1, 0]]
    assert step.next_states == pytest.approx(np.array(expected), abs=2e-5)
    assert step.rewards == pytest.approx([-1 / 40, -1 - 1 / 40, 0])


def test_missing_recordings_say_where_to_get_them(tmp_path):
    for recordings in (None, tmp_path):
        with pytest.raises(ValueError, match="amarack/python-rl"):
            RecordedEpilepsy(recordings)


@pytest.mark.parametrize(
    ("text", "message"), [("1 1 2\n", "belong together"), ("a b", "not a table"), ("nan", "finite")]
)
def test_damaged_recordings_are_refused(folder, text, message):
    (folder / "test_labels.dat").write_text(text)
    with pytest.raises(ValueError, match=message):
        RecordedEpilepsy(folder)


@pytest.mark.parametrize("options", [{"rate": 6}, {"rate": 0.5}, {"gamma": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EpilepsySurrogate(**options)
