import pytest
import torch

from pacrl_torch.models.policy import TargetPolicy, count_actions

STATES = torch.zeros(2, 1)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([1, 0], [[0, 1], [1, 0]]),
        ([[1], [0]], [[0, 1], [1, 0]]),
        ([[0.25, 0.75], [1, 0]], [[0.25, 0.75], [1, 0]]),
        ([0, 0], [[1], [1]]),
        ([[0], [0]], [[1], [1]]),
        ([[1], [1]], [[1], [1]]),
    ],
)
def test_every_form_of_output_becomes_probabilities(output, expected):
    actions = count_actions(torch.arange(len(expected[0])), torch.tensor(output))
    assert TargetPolicy(lambda _: output, actions)(STATES).tolist() == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [([0, 2], "action 2"), ([0.5, 0], "action 0.5"), ([[1, 1], [0, 1]], "softmax"), ([0], "shape")],
)
def test_other_output_is_refused(output, message):
    with pytest.raises(ValueError, match=message):
        TargetPolicy(lambda _: output, 2)(STATES)


def test_codes_that_are_mere_labels_are_refused():
    with pytest.raises(ValueError, match="only 2 numbers occur"):
        count_actions(torch.tensor([0, 10**6]))
    assert count_actions(torch.tensor([0, 4999]), torch.ones(1, 5000)) == 5000
