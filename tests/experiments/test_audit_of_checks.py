"""The audit's invalid cases would give false certificates, were it not for the checks."""

from dataclasses import replace

import pytest

from pacrl_torch.certificates import certifier
from studies.audit.cases import all_cases
from studies.audit.coverage import Coverage, measure_coverage

CASES = all_cases()


@pytest.mark.parametrize(
    "name", ["clusters_retried", "chunks", "copies", "groups_by_state", "reset_stationary"]
)
def test_without_the_checks_a_certificate_is_false(name, monkeypatch):
    monkeypatch.setattr(certifier, "objection", lambda *_: None)
    assert measure_coverage(CASES[name], range(12)).misses >= 3


def test_only_valid_data_may_be_withheld_too_often():
    valid = Coverage(CASES["repeats_coin"], 0.05, 1000, 970, 0, {})
    assert valid.oversensitive
    assert not replace(valid, issued=990).oversensitive
    assert not replace(valid, case=CASES["chunks"]).oversensitive
