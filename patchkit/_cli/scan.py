"""``patchkit scan``: run a plugin, and list what it has changed in the host."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

from patchkit._cli import tracing
from patchkit._cli.options import EXIT_FINDINGS, EXIT_OK
from patchkit._cli.output import print_json, print_table
from patchkit._cli.processes import Died, fork_server
from patchkit._declare.target import is_dotted_name
from patchkit._errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add = parser.add_argument
    add("code", nargs="+", metavar="MODULE[:FUNCTION]", help="what to import and call, in order")
    add("--host", required=True, help="the distribution whose modules are watched")
    add("--all", action="store_true", help="also list the declared patches")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for one run (default: 600)")
    add("--show-output", action="store_true", help="show what the code prints on stderr")


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    for name in args.code:
        if not all(map(is_dotted_name, name.split(":", 1))):
            raise UsageError(f"{name!r} is not of the form MODULE or MODULE:FUNCTION")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = tracing.Traced(None, [], None)
    with fork_server([], args.show_output) as server:
        # The first run finds what has changed, and the second who changes it.
        for _ in range(2):
            job = partial(tracing.run, args.host, args.code, found.suspects)
            result = server.call(job, {"PATCHKIT_STATUS": "0"}, args.timeout)
            found = tracing.Traced(None, [], result.how) if isinstance(result, Died) else result
            if found.error:
                raise UsageError(f"{' '.join(args.code)} {found.error}; --show-output shows more")
    changes = sorted(
        found.changes, key=lambda c: (c.patch is not None, c.file or "", c.line or 0, c.target)
    )
    undeclared = [change for change in changes if change.patch is None]
    if args.json:
        print_json(changes=[change._asdict() for change in changes])
    else:
        declared = len(changes) - len(undeclared)
        print(
            f"Changes to {args.host}: {len(undeclared)} undeclared, {declared} by declared patches"
        )
        if shown := changes if args.all else undeclared:
            rows = ((c.kind, c.target, c.patch or f"{c.file}:{c.line}") for c in shown)
            print_table(["kind", "target", "made by"], rows)
    return EXIT_FINDINGS if undeclared else EXIT_OK
