import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.namespaces import unshare

KIB = 1 << 10
MIB = 1 << 20
# A slab's chunk, a few pages, a copied get, a mapped get, and a copy on several threads.
SIZES = [1000, 20 * KIB, 200 * KIB, 3 * MIB + 1, 30 * MIB + 7]
# A command prefix that stays as the command's parent, as a wrapper script does.
WRAPPER = ["sh", "-c", '"$@"; exit $?', "sh"]


def pattern(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def spill_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def allocated_bytes(store):
    """The memory that the kernel has given the store's file."""
    return os.fstat(store._open().address.fd).st_blocks * 512


def with_mounts(*commands):
    """A command prefix that runs `commands` in a mount namespace of its own first."""
    return unshare("--mount", setup=commands)


def tmpfs(path, size):
    return f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(path))}"


def bind(source, target):
    return f"mount --bind {shlex.quote(str(source))} {target}"


def another_boot(folder):
    """A command prefix under which the kernel seems to have another boot id."""
    (folder / "boot_id").write_text("0badb007-0000-4000-8000-000000000000\n")
    return with_mounts(bind(folder / "boot_id", "/proc/sys/kernel/random/boot_id"))


def mpiexec(ranks):
    on_loopback = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    return [str(Path(sys.executable).with_name("mpiexec")), *on_loopback, "-n", str(ranks)]


def ask(process, line=""):
    """Sends a script one line and returns its answer."""
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def kill(process: subprocess.Popen):
    with process:
        process.kill()
        process.wait()  # first, or the child of a killed unshare could see its input end, and exit cleanly
