import sys
import sysconfig
from pathlib import Path

from setuptools import setup

if sys.platform != "linux":
    sys.exit(f"pyobjstore runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2.")

# Free-threaded Python has no stable ABI, so its wheel serves one version.
is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    cffi_modules=[f"{path}:ffibuilder" for path in sorted(Path("csrc").rglob("build.py"))],
    options={} if is_free_threaded else {"bdist_wheel": {"py_limited_api": "cp310"}},
)
