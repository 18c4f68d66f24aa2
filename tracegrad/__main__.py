"""The command line: `python -m tracegrad <command>`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from tracegrad import __version__


def _info(_: argparse.Namespace) -> None:
    from tracegrad.information import report

    for line in report():
        print(line, flush=True)


def _cache(options: argparse.Namespace) -> None:
    from tracegrad.disk import commands

    try:
        lines = list(commands.listing() if options.action == "list" else commands.clear())
    except OSError as error:
        raise SystemExit(f"tracegrad: the cache cannot be used: {error}") from None
    print(*lines, sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tracegrad")
    parser.add_argument("--version", action="version", version=f"tracegrad {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    commands.add_parser("info", help="show versions, the CPU, the cache, GPUs and settings").set_defaults(run=_info)
    cache = commands.add_parser("cache", help="list or clear the disk cache of compiled code")
    cache.add_argument("action", choices=("list", "clear"))
    cache.set_defaults(run=_cache)
    options = parser.parse_args(arguments)
    options.run(options)


if __name__ == "__main__":
    main()
