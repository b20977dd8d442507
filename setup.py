import sys
from pathlib import Path

from setuptools import setup

if sys.platform != "linux":
    sys.exit(f"pyobjstore runs on Linux only, and this is {sys.platform}. Use a Linux container or WSL 2.")

setup(
    cffi_modules=[f"{path}:ffibuilder" for path in sorted(Path("csrc").rglob("build.py"))],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
