"""Use an installed pyobjstore as a new user would. `--no-compiler` leaves out the op build."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import pyobjstore
from pyobjstore import ops, trials


def total(ref):
    return float(ref.get().sum())


def train(config, data):
    return {"loss": abs(float(data.mean()) - config["guess"])}


def check_the_main_job():
    data = np.random.default_rng(0).random(4_000_000)
    ref = pyobjstore.put(data, name="installed")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        np.testing.assert_allclose(pool.map(total, [ref, ref]), data.sum())
    configs = [{"guess": guess} for guess in (0.1, 0.5, 0.9)]
    results = trials.run(train, configs, params={"data": ref}, metric="loss", mode="min", directory="trials")
    assert results.best().config == {"guess": 0.5}
    listing = subprocess.check_output([sys.executable, "-m", "pyobjstore", "ls", "--json"])
    assert any(item["name"] == "installed" for store in json.loads(listing) for item in store["objects"])


def check_an_op_build():
    Path("op.c").write_text(
        "#include <stddef.h>\n#include <pyobjstore.h>\n"
        "void twice(float *x, size_t n) { while (n--) x[n] *= 2; }\n"
    )
    library = ops.load(["op.c"], "void twice(float *x, size_t n);", cache_dir="cache")
    array = np.arange(4, dtype="float32")
    library.twice(array, array.size)
    assert array.tolist() == [0, 2, 4, 6]


if __name__ == "__main__":
    package = Path(pyobjstore.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
    assert (package / "py.typed").exists()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        check_the_main_job()
        if "--no-compiler" not in sys.argv:
            check_an_op_build()
    print(f"pyobjstore works as installed, on Python {sys.version.split()[0]} with numpy {np.__version__}")
