"""Metrics, feature rows, events and verdicts stay as recorded in tests/golden."""

import json

import numpy as np
import pytest

from golden.cases import DIRECTORY, RUNS, run_case

RESULTS = json.loads((DIRECTORY / "results.json").read_text())
TOLERANCE = 1e-4


def assert_close(actual, expected, path):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_close(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, values in enumerate(zip(actual, expected, strict=True)):
            assert_close(*values, f"{path}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), path
    else:
        assert actual == expected, path


def assert_golden(case, mode, **options):
    summary, features = run_case(case, mode, **options)
    assert_close(summary, RESULTS[f"{case} {mode}"], case)
    with np.load(DIRECTORY / "features.npz") as recorded:
        prefix = f"{case} {mode} "
        assert {name.removeprefix(prefix) for name in recorded if name.startswith(prefix)} == features.keys()
        for name, rows in features.items():
            np.testing.assert_allclose(rows, recorded[prefix + name], TOLERANCE, TOLERANCE, err_msg=name)


@pytest.mark.parametrize(("case", "mode"), RUNS)
def test_golden_values(case, mode):
    assert_golden(case, mode)
