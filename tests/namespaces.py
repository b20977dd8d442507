"""Commands that run in namespaces of their own. Where the machine refuses those, the test is skipped."""

import functools
import os
import subprocess

import pytest


def unshare(*options, setup=()):
    """A command prefix: unshare with `options`, and then the shell commands in `setup`.

    Call it inside a test or a fixture, not while a module is imported.
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *as_root, *options]
    require(prefix)
    return [*prefix, "sh", "-ec", "; ".join([*setup, 'exec "$@"']), "sh"] if setup else prefix


def require(prefix):
    """Skips the test unless a command can run under this prefix."""
    if reason := _refusal(tuple(prefix)):
        pytest.skip(f"`{' '.join(prefix)}` does not work here: {reason}")


@functools.cache
def _refusal(prefix):
    try:
        trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        return f"{prefix[0]} is not installed"
    return (trial.stderr.strip() or f"exit status {trial.returncode}") if trial.returncode else None
