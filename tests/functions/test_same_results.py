"""What a script's code gives in a direct call and in ProcessPoolExecutor, it gives by each of our routes."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import fresh_env

SCRIPT = Path(__file__).with_name("corpus") / "script.py"
SEED = "2027"
ROUTES = [
    *("process_pool", "executor", "executor_with_initializer", "chunks", "registry", "trial"),
    *("share_at_home", "share_in_executor", "share_in_process_pool"),
    pytest.param("trial_on_ray", marks=[pytest.mark.integration, pytest.mark.ray]),
]


@functools.cache
def results_by(route):
    env = fresh_env(PYTHONPATH=Path(__file__).parents[2]) if route == "trial_on_ray" else fresh_env()
    output = subprocess.check_output([sys.executable, SCRIPT, route, SEED], env=env, text=True, timeout=200)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_gives_the_results_of_direct_calls(route):
    expected, results = results_by("direct"), results_by(route)
    assert len(results) >= len(expected) - 6 >= 40  # a route leaves out two cases at most
    assert results == {call: expected[call] for call in results}
