import subprocess
import sys
from pathlib import Path

import pytest

from tests.crash import payloads
from tests.support import fresh_env


@pytest.mark.parametrize("capacity", ["8MiB", "1GiB"], ids=["spilling", "in huge pages"])
def test_a_kill_storm_leaves_no_wrong_byte_and_no_leak(capacity):
    # On a loaded machine only a hang can be told from a slow turn; `make stress` allows one second.
    options = ["--kills=300", f"--capacity={capacity}", "--stall-limit=30"]
    storm = subprocess.run(
        [sys.executable, "-m", "tests.crash.storm", *options],
        cwd=Path(__file__).parents[2],
        env=fresh_env(),
        capture_output=True,
        text=True,
    )
    assert storm.returncode == 0, storm.stdout + storm.stderr
    figures = dict(line.split(": ") for line in storm.stdout.splitlines())
    assert figures["leaked bytes"] == "0"
    assert int(figures["actions"]) >= 300 and int(figures["forks"]) and int(figures["messages"])
    assert capacity != "8MiB" or int(figures["most objects on disk"])


@pytest.mark.parametrize("index", [0, 1, 4000, -1])
def test_a_payload_shows_any_changed_bit(index):
    array = payloads.make(77, 5000)
    assert payloads.seed_of(array) == 77
    array.view("u1")[index] ^= 4
    with pytest.raises(payloads.WrongByteError):
        payloads.seed_of(array)
