import ctypes
import json

import pytest

import pyobjstore
from pyobjstore import ops

PR_SET_THP_DISABLE = 41


def findings(done):
    return {item["check"]: item for item in json.loads(done.stdout)}


def test_the_command_gives_its_version_and_its_usage(cli):
    assert cli.process("--version").stdout == f"pyobjstore {pyobjstore.__version__}\n"
    bare = cli.process()
    assert (bare.returncode, bare.stderr[:17]) == (2, "usage: pyobjstore")
    assert "list stores and their objects" in bare.stderr


def test_doctor_reports_the_settings_in_force(cli, tmp_path):
    done = cli.process(
        "doctor", "--json", env={"PYOBJSTORE_CAPACITY": "48MiB", "PYOBJSTORE_SPILL_DIR": tmp_path}
    )
    found = findings(done)
    assert done.returncode == 0
    assert "holds 48.0 MiB" in found["memory"]["found"]
    assert found["spill folder"]["found"].startswith(f"{tmp_path}, ")
    assert found["compiler"]["status"] == "ok"
    assert list((tmp_path / "xdg/pyobjstore/ops").iterdir()) == []


def test_doctor_tries_the_real_op_cache_and_blames_only_what_is_wrong(cli, tmp_path):
    (file := tmp_path / "file").touch()
    found = findings(
        cli.process(
            "doctor", "--json", env={"PYOBJSTORE_OP_CACHE": file / "ops", "PYOBJSTORE_SPILL_DIR": file}
        )
    )
    assert found["compiler"]["status"] == "warning"
    assert "cannot write to the op cache" in found["compiler"]["found"]
    assert found["spill folder"]["status"] == "error"
    assert found["huge pages"]["status"] != "error"


def test_doctor_wraps_to_the_terminal(cli):
    lines = cli.in_terminal(60, "doctor")
    assert max(map(len, lines)) <= 60
    assert "PYOBJSTORE_CAPACITY changes it." in " ".join(" ".join(lines).split())


def test_doctor_warns_of_what_is_lacking_and_says_what_it_costs(cli):
    prctl = ctypes.CDLL(None).prctl
    done = cli.process(
        "doctor",
        "--json",
        env={"CC": "no-such-compiler", "PYOBJSTORE_SPILL_DIR": "/dev/shm", "PYOBJSTORE_CAPACITY": "15TiB"},
        preexec_fn=lambda: prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))),
    )
    found = findings(done)
    assert done.returncode == 0
    assert [item["status"] for item in found.values()] == ["warning"] * 4
    assert "ms per GiB" in found["huge pages"]["cost"]
    assert "in RAM" in found["spill folder"]["found"]
    assert "no-such-compiler" in found["compiler"]["found"]


def test_doctor_fails_on_a_setting_that_stops_the_store(cli):
    done = cli.process("doctor", env={"PYOBJSTORE_CAPACITY": "lots"})
    assert done.returncode == 1
    assert "error   memory        'lots' is not a size" in done.stdout


def test_bench_times_the_store_beside_pickle(cli):
    cases = cli.json("bench", "--size", "2MiB")
    assert cases[0]["case"] == "First put, 2.0 MiB"
    assert all(case["seconds"] > 0 and case["pickle_seconds"] > 0 for case in cases)
    assert "GB/s" in cli("bench", "--size", "1001KiB")


@pytest.mark.parametrize("size", ["0", "900TiB", "big"])
def test_bench_refuses_a_size_that_it_cannot_run(cli, size):
    assert "size" in cli("bench", "--size", size, status=1)


def test_ops_lists_builds_and_prunes_the_stale_then_the_old(cli, tmp_path):
    cache = ("--cache-dir", tmp_path / "cache")
    assert cli("ops", *cache) == f"0 builds (0 B) in {cache[1]}, which does not exist\n"
    assert "is a file" in cli("ops", "--cache-dir", __file__, status=1)
    sources = [tmp_path / "kept.c", tmp_path / "edited.c"]
    for source in sources:
        source.write_text("int one(void) { return 1; }")
        ops.build([source], cache_dir=cache[1])
    sources[1].write_text("int two(void) { return 2; } /* edited */")
    states = {entry["sources"][0]: entry["state"] for entry in cli.json("ops", *cache)}
    assert states == {str(sources[0]): "ready", str(sources[1]): "stale"}
    _, header, *lines = cli.in_terminal(56, "ops", *cache)
    assert max(map(len, lines)) <= 56
    assert "".join(line[header.index("SOURCES") :] for line in lines) == f"{sources[1]}{sources[0]}"
    assert "is not an age" in cli("ops", "prune", *cache, "--older-than", "30", status=1)
    assert "go with" in cli("ops", *cache, "--older-than", "0s", status=1)
    assert "edited.c" in cli("ops", "prune", *cache, "--older-than", "1d")
    assert "kept.c" in cli("ops", "list", *cache)
    assert cli("ops", "prune", *cache, "--older-than", "0s").startswith("Removed 1 build ")
    assert cli.json("ops", *cache) == []
