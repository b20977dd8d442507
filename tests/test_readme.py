"""Follows the README as a new user does. CI also runs this on the wheel, in clean environments."""

import json
import re
import subprocess
import sys

from tests.support import eventually, fresh_env, run_script
from tests.test_docs import BLOCK, ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")
FIRST_EXAMPLE, TUNING = (block["code"] for block in BLOCK.finditer(README))


def test_the_first_example_sums_its_array_in_a_worker():
    assert 4.9e6 < float(run_script(FIRST_EXAMPLE)) < 5.1e6


def test_the_tuning_example_gives_a_model_and_ls_shows_its_data_meanwhile(tmp_path):
    def command(*arguments):
        words = [sys.executable, "-m", "pyobjstore", *arguments]
        return subprocess.run(words, cwd=tmp_path, env=fresh_env(), capture_output=True, text=True).stdout

    def shared_dataset():
        assert driver.poll() is None, "it ended before ls showed its data in a worker"
        for store in json.loads(command("ls", "--json")):
            for item in store["objects"]:
                if item["name"] == "dataset" and {driver.pid} < set(item["holders"]):
                    return store["id"]

    (tmp_path / "tune.py").write_text(TUNING, encoding="utf-8")
    with subprocess.Popen(
        [sys.executable, "tune.py"], cwd=tmp_path, env=fresh_env(), stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            listing, progress = command("ls", eventually(shared_dataset, timeout=120)), command("trials")
            output, _ = driver.communicate(timeout=240)
        finally:
            driver.kill()
    assert re.search(r" dataset +tuple +156\.\d MiB +memory +its name, ", listing)
    assert "still running" in progress
    assert (
        float(re.fullmatch(r"\{'alpha': \S+\} \{'accuracy': (\S+)\} SGDClassifier\(.*\)\n", output)[1]) > 0.7
    )
