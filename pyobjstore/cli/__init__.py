"""The `pyobjstore` command. Each subcommand returns an Answer, which is printed as text or as JSON."""

from __future__ import annotations

import argparse
import gc
import importlib
import signal
import sys
from collections.abc import Sequence

import pyobjstore
from pyobjstore._system.text import printable
from pyobjstore.cli._output import Answer


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.freeze()  # collecting what numpy's import made would take a tenth of a short command's time
    options = _parse(sys.argv[1:] if argv is None else argv)
    module, function = options.handler.split(".")
    try:
        answer: Answer = getattr(importlib.import_module(f"{__name__}.{module}"), function)(options)
        answer.print(as_json=options.json)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (pyobjstore.Error, OSError) as error:
        print(f"pyobjstore: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return int(answer.failed)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pyobjstore", description="Look inside this user's object stores.")
    parser.add_argument("--version", action="version", version=f"pyobjstore {pyobjstore.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--json", action="store_true", help="print JSON instead of text")
        added.set_defaults(handler=handler)
        return added

    store_help = "a store's name, or the start of its id"
    ls = command("ls", "_stores.list_stores", "list stores and their objects, largest first")
    ls.add_argument("store", nargs="?", help=f"{store_help} (default: every store)")
    ls.add_argument("-a", "--all", action="store_true", help="show every object, not only the largest")

    rm = command("rm", "_stores.remove", "delete objects, or a whole store")
    rm.add_argument("store", help=store_help)
    rm.add_argument("names", nargs="*", metavar="name", help="an object's name")
    rm.add_argument("--id", action="append", default=[], dest="ids", metavar="ID", help="an id shown by ls")
    rm.add_argument("--stranded", action="store_true", help="objects kept only by pickles that nobody loaded")
    rm.add_argument("--destroy", action="store_true", help="the named store itself, with all its objects")

    check = command("check", "_stores.check", "verify the invariants of stores")
    check.add_argument("store", nargs="?", help=f"{store_help} (default: every store)")

    ops = command("ops", "_ops.run", "list or prune the cache of compiled ops")
    ops.add_argument("action", nargs="?", choices=["list", "prune"], default="list")
    ops.add_argument("--cache-dir", metavar="DIR", help="the cache's folder, if not the default")
    ops.add_argument("--older-than", metavar="AGE", help="prune builds unused for 30d, 12h, 10m or 0s too")
    ops.add_argument(
        "--max-size", metavar="SIZE", help="prune the least recently used down to, say, 1GiB too"
    )

    trials = command("trials", "_trials.run", "show the results of an experiment, or steer a running one")
    trials.add_argument(
        "directory",
        nargs="?",
        help="an experiment's folder, or a folder of them for the latest (default: ./pyobjstore-trials)",
    )
    trials.add_argument("--metric", help="rank and plot by this metric (default: the experiment's own)")
    trials.add_argument("--mode", choices=["min", "max"], help="which end of the metric is best")
    trials.add_argument("--plot", metavar="FILE", help="draw the metric curves to a .png, .svg or .pdf file")
    trials.add_argument("-a", "--all", action="store_true", help="show every trial, not only the first")
    trials.add_argument("--stop", type=int, action="append", default=[], metavar="N", help="stop trial N")
    trials.add_argument(
        "--add",
        action="append",
        default=[],
        metavar="CONFIG",
        help="""run one more trial, such as '{"rate": 0.1}'""",
    )

    bench = command("bench", "_bench.run", "measure put and get on this machine, beside pickle")
    bench.add_argument("--size", default="256MiB", help="of the large array (default: %(default)s)")

    command("doctor", "_doctor.run", "check huge pages, the memory limit, the spill folder and the compiler")

    if not arguments:
        parser.exit(2, parser.format_help())
    if arguments[0] == "rm" and "--" not in arguments:  # plain parsing refuses names after an option
        return rm.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)
