import os
import shlex
import subprocess

import numpy as np

from tests.namespaces import unshare

KIB = 1 << 10
MIB = 1 << 20
# A slab's chunk, a few pages, a copied get, a mapped get, and a copy on several threads.
SIZES = [1000, 20 * KIB, 200 * KIB, 3 * MIB + 1, 30 * MIB + 7]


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


def ask(process, line=""):
    """Sends a script one line and returns its answer."""
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def kill(process: subprocess.Popen):
    with process:
        process.kill()
