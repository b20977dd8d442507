import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from rich.cells import cell_len

import pyobjstore
from tests.support import fresh_env, start_script


class Loud:
    def __reduce__(self):
        return pytest.fail, ("the listing unpickled an object",)


def test_ls_shows_another_jobs_objects_with_their_holder(cli):
    code = """
        import numpy as np, pyobjstore
        ref = pyobjstore.put(np.ones((1024, 256), "float32"), name="train")
        print(pyobjstore.job_store().info().id, flush=True)
        input()
    """
    with start_script(code) as job:
        store_id = job.stdout.readline().strip()
        everything, one = cli.process("ls").stdout, cli.process("ls", store_id[:8]).stdout
        refusal = cli("rm", store_id, "--destroy", status=1)
        job.communicate("\n")
    assert re.search(rf"train +float32\[1024, 256\] +1\.0 MiB +memory +its name, \S+\[{job.pid}\]\n", one)
    assert one in everything
    assert "belongs to a running job" in refusal
    assert "no store has the name or id" in cli("ls", store_id, status=1)


def test_ls_json_gives_every_field_and_unpickles_nothing(cli, named):
    inner = named.put(Loud())
    named.put({"inner": inner}, "outer")
    pickle.dumps(inner)
    (listing,) = cli.json("ls", "demo")
    by_name = {item["name"]: item for item in listing["objects"]}
    assert (listing["name"], listing["capacity"], listing["stats"]["objects"]) == ("demo", 64 << 20, 2)
    assert by_name["outer"]["type"] == "dict"
    assert by_name[None]["type"].endswith("Loud")
    assert (by_name[None]["holders"], by_name[None]["parents"]) == ([os.getpid()], 1)
    assert by_name[None]["nbytes"] == inner.nbytes
    assert "1 stored object, 1 unloaded pickle" in cli("ls", "demo")


def test_ls_shows_drafts_and_leaves_spilled_objects_on_disk(cli, named):
    for index in range(5):
        named.put(np.ones(20 << 20, "uint8"), f"big{index}")
    with named.create(10, "uint8"):
        before = named.stats()
        states = {item["state"] for item in cli.json("ls", "demo")[0]["objects"]}
        assert named.stats() == before
    assert re.search(r" in memory, \d+\.\d MiB on disk\n", cli("ls", "demo"))
    assert states == {"memory", "spilled", "draft"}


def test_ls_shows_the_largest_and_counts_the_rest(cli, named):
    for index in range(25):
        named.put(np.ones(100 * index), f"array{index}")
    assert re.findall(r"array(\d+)", cli("ls", "demo")) == list(map(str, range(24, 4, -1)))
    assert "and 5 more objects" in cli("ls", "demo")
    assert cli("ls", "demo", "--all").count("array") == 25


def test_names_reach_the_terminal_as_text(cli, named):
    name = "\x1b[2J[bold]数据\n\u202e"
    named.put(1, name)
    assert r"\x1b[2J[bold]数据\n\u202e" in cli("ls", "demo")
    assert cli.json("ls", "demo")[0]["objects"][0]["name"] == name
    in_ascii = cli.process(
        "ls", "demo", env={"PYOBJSTORE_DIR": os.environ["PYOBJSTORE_DIR"], "PYTHONIOENCODING": "ascii"}
    )
    assert r"\u6570\u636e" in in_ascii.stdout


def test_a_closed_pipe_ends_ls_quietly(named):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pyobjstore", "ls"]
    env = fresh_env(PYOBJSTORE_DIR=os.environ["PYOBJSTORE_DIR"])
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=env, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(("redirection", "status", "errors"), [(">&-", 0, 0), (">/dev/full", 1, 1)])
def test_output_that_goes_nowhere_gives_no_traceback(redirection, status, errors):
    command = ["sh", "-c", f'"$0" -m pyobjstore ops {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, env=fresh_env(PYTHONUNBUFFERED=""), timeout=60)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, errors)


def test_a_terminal_gets_a_table_that_fits_and_a_pipe_the_whole(cli, named, tmp_path):
    name = "数据" * 40
    named.put(np.ones((500, 64), "float32"), name)
    named.put(1, "short")
    assert name in cli("ls", "demo")
    _, *wide = cli.in_terminal(80, "ls", "demo", env={"PYOBJSTORE_DIR": tmp_path})
    assert max(map(cell_len, wide)) <= 80
    assert re.search(r"(数据)+数?\.\.\. +float32\[500, 64\] +125\.1 KiB +memory +its name$", wide[1])
    assert len({cell_len(line.partition("memory")[0]) for line in wide[1:]}) == 1
    _, *narrow = cli.in_terminal(50, "ls", "demo", env={"PYOBJSTORE_DIR": tmp_path})
    assert max(map(cell_len, narrow)) <= 50
    assert narrow[0].split() == ["ID", "NAME", "TYPE"]
    assert narrow[-1].startswith("... and 3 more columns")


def test_rm_takes_names_after_options_and_names_that_look_like_options(cli, named):
    for name in ("a", "-b"):
        named.put(1, name)
    assert '"deleted": 1' in cli("rm", "demo", "--json", "a")
    assert cli("rm", "demo", "--", "-b").startswith("Deleted 1 object")


def test_rm_says_why_a_draft_or_a_deleted_object_cannot_go(cli, named):
    named.put(1, "kept")
    ref = named.put(np.ones(1 << 20))
    in_use = ref.get()
    named.delete(ref)
    with named.create(10):
        ids = {info.state: f"{info.id:x}" for info in named.objects()}
        assert "still being written" in cli("rm", "demo", "kept", "--id", ids["draft"], status=1)
    assert f"[{os.getpid()}] lets go" in cli("rm", "demo", "--id", ids["ended"], status=1)
    assert named.get("kept") == in_use[0]


def test_rm_deletes_by_name_and_by_id(cli, named):
    for name in "abc":
        named.put(name, name)
    unnamed = named.put(np.ones(5))
    (object_id,) = (item["id"] for item in cli.json("ls", "demo")[0]["objects"] if not item["name"])
    assert cli.json("rm", "demo", "a", "b", "a", "--id", object_id)["deleted"] == 3
    assert named.names() == ["c"]
    assert not unnamed.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "kept", "typo"], "no object with the name 'typo'"),
        (["demo", "kept", "--id", "ff"], "no object with the id 'ff'"),
        (["demo"], "say what to remove"),
        (["demo", "kept", "--destroy"], "say what to remove"),
        (["dem", "--destroy"], "no store has the name or id 'dem'"),
        (["", "--stranded"], "no store has the name or id ''"),
    ],
)
def test_a_mistaken_rm_deletes_and_creates_nothing(cli, named, tmp_path, arguments, message):
    named.put(1, "kept")
    files = set(tmp_path.iterdir())
    assert message in cli("rm", *arguments, status=1)
    assert named.get("kept") == 1
    assert set(tmp_path.iterdir()) == files


def test_rm_stranded_frees_only_what_unloaded_pickles_alone_keep(cli, named):
    held, by_name = named.put("held"), named.put("named", "name")
    pickle.dumps([held, by_name, named.put("stranded")])
    del by_name
    assert "rm --stranded" in cli("ls", "demo")
    assert cli.json("rm", "demo", "--stranded")["deleted"] == 1
    assert (held.get(), named.get("name"), named.stats().objects) == ("held", "named", 2)


def test_rm_destroy_removes_a_named_store(cli, named):
    path = named.info().path
    assert cli("rm", "demo", "--destroy") == "Destroyed store demo.\n"
    assert not os.path.exists(path)


def test_a_destroyed_store_that_is_still_open_is_left_out(cli):
    private = pyobjstore.Store()
    store_id, ref = private.info().id, private.put(1)
    assert store_id[:6] in cli("ls", store_id)
    private.destroy()
    assert store_id[:6] not in cli.process("ls").stdout + cli.process("check").stdout
    assert "no store has the name or id" in cli("check", store_id, status=1)
    assert not ref.exists()


def test_check_and_ls_report_a_damaged_store_beside_a_sound_one(cli, named):
    assert cli("check", "demo") == "demo: ok\n"
    with pyobjstore.Store("broken") as broken:
        path = broken.info().path
    os.truncate(path, 100)
    verdicts = {item["store"]: item["ok"] for item in cli.json("check", status=1)}
    assert (verdicts["demo"], verdicts["broken"]) == (True, False)
    listing = cli("ls", status=1)
    assert "Store demo: 0 objects" in listing
    assert "\nbroken: " in listing
    assert os.path.basename(path) in cli("rm", "broken", "--destroy", status=1)
