"""Every public call, on sizes that nothing was tuned for. Importing a module here registers its cases."""

from benchmarks.corners import commands, machines, runs, store, streams, tools, torch_parts, trainers
from benchmarks.corners.case import CASES

__all__ = ["CASES", "commands", "machines", "runs", "store", "streams", "tools", "torch_parts", "trainers"]
