"""Hosts as network namespaces on one bridge, with links of limited rate and no route to anything else."""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
import tempfile

from tests import namespaces
from tests.remote.machines import RAY_HEAD, RAY_SETTINGS, START_RAY_NODE, Machine, ray_node_options
from tests.services import offline_env

_AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
_QUEUE = "20ms"
_RAY_PORT = 6379


class Host(Machine):
    """A machine with an address of its own, which its code knows as `address`."""

    def __init__(self, address, link, namespace, env):
        super().__init__(prefix=namespace, **env)
        self.address, self.link, self.namespace = address, link, namespace
        self.start("address = given", given=address)

    def sent(self):
        """The bytes that have left by its link, with their headers."""
        return self._counters()["tx"]["bytes"]

    def received(self):
        return self._counters()["rx"]["bytes"]

    def _counters(self):
        return json.loads(_shell(self.namespace, "ip -json -stats link show eth0"))[0]["stats64"]


class Network:
    """`rate` is in bytes a second, for each link and direction. Use it in a `with` block."""

    def __init__(self, rate):
        self.rate = rate
        self.hosts = []
        self._numbers = itertools.count(1)
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        namespaces.require(["unshare", "--net", *_AS_ROOT])
        with self._stack as stack:
            # A short path, since Ray puts sockets there.
            folder = tempfile.TemporaryDirectory(prefix="net-", dir="/tmp", ignore_cleanup_errors=True)
            self._folder = stack.enter_context(folder)
            self._env = offline_env(self._folder) | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
            self._switch_pid, self._switch = self._new_namespace(["unshare", "--net", *_AS_ROOT])
            _shell(self._switch, "ip link add switch type bridge; ip link set switch up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_hosts(self, count, **env):
        added = [self._add_host(env) for _ in range(count)]
        for host in added:
            host.result()
        return added

    def limit(self, host, *, up=None, down=None):
        """Sets the rates at which the host sends and receives."""
        for namespace, link, rate in ((host.namespace, "eth0", up), (self._switch, host.link, down)):
            if rate:
                bucket = f"rate {int(rate)}bps burst {max(int(rate) // 100, 70_000)} latency {_QUEUE}"
                _shell(namespace, f"tc qdisc replace dev {link} root tbf {bucket}")

    def unplug(self, host):
        """Unlike a kill, this closes no connection: the others just hear nothing more."""
        _shell(self._switch, f"ip link set {host.link} nomaster")

    def remove(self, host):
        host.kill()
        self.hosts.remove(host)

    def start_ray(self, head, nodes, object_store_bytes=100 << 20):
        """A head without CPUs, whose interpreter is connected as `ray`, and nodes of one CPU."""
        address = f"{head.address}:{_RAY_PORT}"

        def options(host, **own):
            return ray_node_options(host.address, self._folder, object_store_bytes) | own

        for host in (head, *nodes):
            host("os.environ.update(settings)", settings=RAY_SETTINGS)
        head(START_RAY_NODE, options=options(head, gcs_server_port=_RAY_PORT, **RAY_HEAD))
        for first in range(0, len(nodes), 4):  # more at once would miss Ray's deadlines on a small machine
            for node in nodes[first : first + 4]:
                node.start(START_RAY_NODE, options=options(node, num_cpus=1, gcs_address=address))
            for node in nodes[first : first + 4]:
                node.result()
        head(
            """
            import ray
            ray.init(where, _node_ip_address=address, log_to_driver=False, logging_level="WARNING")
            deadline = time.monotonic() + 60
            while ray.cluster_resources().get("CPU", 0) < count:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            """,
            where=address,
            count=len(nodes),
        )

    def _add_host(self, env):
        number = next(self._numbers)
        address, link = f"10.0.0.{number}", f"port{number}"
        pid, namespace = self._new_namespace([*self._switch, "unshare", "--net"])
        _shell(
            self._switch,
            f"ip link add {link} type veth peer name eth0 netns {pid}; ip link set {link} master switch up",
        )
        _shell(namespace, f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up")
        host = self._stack.enter_context(Host(address, link, namespace, self._env | env))
        self.limit(host, up=self.rate, down=self.rate)
        self.hosts.append(host)
        return host

    def _new_namespace(self, unshare):
        """Gives the process that keeps it, and the prefix of a command that runs inside."""
        keeper = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._stack.enter_context(keeper)
        self._stack.callback(keeper.kill)
        assert keeper.stdout.readline()
        as_root = ["--user", "--preserve-credentials"] if _AS_ROOT else []
        return keeper.pid, ["nsenter", "--target", str(keeper.pid), "--net", *as_root]


def _shell(namespace, commands):
    # An ordinary user's PATH often leaves out the folders that hold ip and tc.
    script = f'PATH="$PATH:/usr/sbin:/sbin"; {commands}'
    return subprocess.run([*namespace, "sh", "-ec", script], check=True, stdout=subprocess.PIPE).stdout
