"""The serving guide's two files, as written, under real gunicorn."""

import contextlib
import http.client
import json
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.services import LOOPBACK, running
from tests.support import eventually, fresh_env, run_script
from tests.test_docs import ROOT, save_files_of

pytestmark = pytest.mark.integration
WORKERS = 2

# The user nobody may be unable to read Python's own files, so root first imports all that will be needed.
IMPORTS = """
import encodings.idna, json, os, pkgutil, pwd, runpy, sys
import gunicorn.http.wsgi, gunicorn.workers.sync, numpy, pyobjstore
with pyobjstore.Store() as unrelated:
    unrelated.get_or_put("x", lambda: {"x": numpy.ones(100_000)}).get(readonly=True)
"""
AS_NOBODY = 'os.setuid(pwd.getpwnam("nobody").pw_uid)\n'


class Site:
    def __init__(self, folder, listener, options):
        self.folder, self.listener, self.options = folder, listener, options
        self.env = {"PYOBJSTORE_DIR": folder, "PYOBJSTORE_SPILL_DIR": folder}
        save_files_of((ROOT / "docs/guides/serve.md").read_text("utf-8"), folder)
        (folder / "settings.py").write_text(IMPORTS)

    @contextlib.contextmanager
    def serving(self):
        fd = self.listener.fileno()
        command = [sys.executable, "-m", "gunicorn", f"--workers={WORKERS}", f"--bind=fd://{fd}"]
        command += ["--no-control-socket", "--config=settings.py", *self.options, "app"]
        with running(command, env=fresh_env(**self.env), pass_fds=[fd], cwd=self.folder) as server:
            yield psutil.Process(server.pid)

    def publish(self, version):
        become = AS_NOBODY if "--user=nobody" in self.options else ""
        run_script(f"{IMPORTS}{become}runpy.run_path('publish.py')", version, env=self.env, cwd=self.folder)

    def version(self):
        with contextlib.closing(http.client.HTTPConnection(*self.listener.getsockname(), timeout=60)) as link:
            link.request("GET", "/")
            answer = json.load(link.getresponse())
        assert answer["score"] == 1000 * answer["version"]
        return answer["version"]

    def versions(self):
        with ThreadPoolExecutor(2 * WORKERS) as clients:
            return set(clients.map(lambda _: self.version(), range(40)))


@pytest.fixture(params=["", "--preload", "--user=nobody", "--user=nobody --preload"])
def site(request):
    pytest.importorskip("gunicorn")
    if "--user" in request.param and os.geteuid() != 0:
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as folder, socket.create_server((LOOPBACK, 0)) as listener:
        os.chmod(folder, 0o1777)  # as /dev/shm is
        yield Site(Path(folder), listener, request.param.split())


@contextlib.contextmanager
def replacing_every_worker(master):
    eventually(lambda: len(master.children()) == WORKERS, 60)
    old = set(master.children())
    yield old
    eventually(lambda: len(new := set(master.children())) == WORKERS and not new & old, 60)


def test_a_published_model_outlasts_a_reload_killed_workers_and_a_restart(site):
    with site.serving() as master:
        assert site.versions() == {1}
        site.publish(2)
        assert site.versions() == {2}

        with replacing_every_worker(master):
            master.send_signal(signal.SIGHUP)
        assert site.versions() == {2}

        with replacing_every_worker(master) as workers:
            for worker in workers:
                worker.kill()
        assert site.versions() == {2}

        with ThreadPoolExecutor(1) as background:
            publishing, seen = background.submit(site.publish, 3), []
            while not publishing.done():
                seen.append(site.version())
            publishing.result()
        assert seen == sorted(seen) and site.versions() == {3}

    with site.serving():
        assert site.versions() == {3}
