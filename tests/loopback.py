"""Run a command with loopback as its only network: python -m tests.loopback COMMAND [ARGUMENT...]

It needs unshare (util-linux) and ip (iproute2), and either root or unprivileged user namespaces.
"""

import functools
import os
import subprocess
import sys

from tests.services import offline

# An ordinary user's PATH often leaves out the folders that hold ip.
_BRING_UP = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'


def isolated(command):
    """`command`, wrapped so that it runs in a network namespace of its own."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    return ["unshare", "--net", *as_user, "sh", "-c", _BRING_UP, "sh", *command]


@functools.cache
def obstacle():
    """Why this machine cannot make the namespace, or None if it can."""
    try:
        trial = subprocess.run(isolated(["true"]), capture_output=True, text=True)
    except FileNotFoundError:
        return "unshare is not installed"
    return trial.stderr.strip() if trial.returncode else None


def main(command):
    if not command:
        return __doc__
    if obstacle():
        return (
            f"Cannot make a network namespace: {obstacle()}\n"
            "Install util-linux and iproute2, and run as root or allow unprivileged user namespaces."
        )
    with offline():
        status = subprocess.call(isolated(command))
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
