"""``patchkit bisect``: which patches make a command fail."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from patchkit._cli.culprits import smallest_failing, with_needs
from patchkit._cli.planning import plan_sets
from patchkit._cli.shared import EXIT_FINDINGS, EXIT_OK, load_sets, print_json
from patchkit._declare import Patch
from patchkit._env import env_list
from patchkit._errors import UsageError
from patchkit._plan import Verdict
from patchkit._plan.settings import Selection
from patchkit._suggest import did_you_mean


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="count a longer run as a failure"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERNS",
        help="ids or globs to leave on, such as those that the host cannot start without",
    )
    parser.add_argument("--show-output", action="store_true", help="show CMD's output on stderr")
    parser.add_argument("command", nargs="+", metavar="CMD", help="the command, after --")


def run(args: argparse.Namespace) -> int:
    if args.timeout is not None and not args.timeout > 0:
        raise UsageError(f"--timeout takes a positive number of seconds, not {args.timeout}")
    rows = plan_sets(load_sets(args))
    # Guards and ranges are left to CMD, which may have another environment than this command.
    patches = [row.patch for row in rows if row.status is not Verdict.DISABLED]
    needs = _needs(patches)
    keep = _kept(args.keep, [row.patch.id for row in rows])
    required = with_needs((p.id for p in patches if p.required or keep.match(p.id)), needs)
    suspects = list(dict.fromkeys(patch.id for patch in patches if patch.id not in required))
    needs = {id: [other for other in needs[id] if other in suspects] for id in suspects}
    trials = _Trials(args.command, suspects, args.timeout, args.show_output)

    culprits: list[str] = []
    if not trials.fails(frozenset(suspects)):
        outcome, message = "passes", "The command passes with all patches on: nothing to find."
    elif trials.fails(frozenset()):
        outcome, message = "always-fails", _always_fails(required)
    else:
        found = smallest_failing(suspects, needs, trials.fails)
        culprits = [id for id in suspects if id in found]
        outcome, message = "found", _verdict(culprits, patches)

    if args.json:
        print(message, file=sys.stderr)
        print_json(
            culprits=culprits, outcome=outcome, kept_on=sorted(required), runs=len(trials.results)
        )
    else:
        print(message)
    return EXIT_OK if outcome == "passes" else EXIT_FINDINGS


def _kept(values: list[str], ids: list[str]) -> Selection:
    keep = Selection("--keep", env_list("--keep", {"--keep": ",".join(values)}))
    for pattern in keep.unmatched(ids):
        raise UsageError(f"--keep: {pattern!r} matches no patch{did_you_mean(pattern, ids)}")
    return keep


def _needs(patches: list[Patch]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for patch in patches:
        if patch.group:
            groups[patch.group].append(patch.id)
    return {patch.id: [*patch.requires, *groups.get(patch.group or "", ())] for patch in patches}


def _always_fails(required: frozenset[str]) -> str:
    rest = f" but the required ones and those kept: {', '.join(sorted(required))}"
    return (
        f"The command fails with no patches on{rest if required else ''}.\n"
        "So none of the others is the cause, unless it cannot run without some: "
        "then leave those on with --keep."
    )


def _verdict(culprits: list[str], patches: list[Patch]) -> str:
    guilty = [patch for patch in patches if patch.id in culprits]
    heading = "this patch" if len(culprits) == 1 else f"these {len(culprits)} patches together"
    lines = [f"The command fails with {heading}:"]
    for patch in guilty:
        ties = [f"required by {other.id}" for other in guilty if patch.id in other.requires]
        ties += [f"in the group {patch.group}"] if patch.group else []
        lines.append(f"  {patch.id}" + (f" ({', '.join(ties)})" if ties else ""))
    return "\n".join([*lines, f"To go without: PATCHKIT_DISABLE={','.join(culprits)}"])


@dataclass
class _Trials:
    """Runs the command, once for each set of patches."""

    command: list[str]
    suspects: list[str]
    timeout: float | None
    show_output: bool
    results: dict[frozenset[str], bool] = field(default_factory=dict)

    def fails(self, enabled: frozenset[str]) -> bool:
        if enabled not in self.results:
            started = time.monotonic()
            run = f"run {len(self.results) + 1}: {len(enabled)} of {len(self.suspects)} patches on"
            print(f"{run} ...", end="\n" if self.show_output else " ", file=sys.stderr, flush=True)
            status = self._run([id for id in self.suspects if id not in enabled])
            result = {0: "passes", None: "times out"}.get(status, f"fails with status {status}")
            print(f"{result} ({time.monotonic() - started:.1f} s)", file=sys.stderr)
            self.results[enabled] = status != 0
        return self.results[enabled]

    def _run(self, disabled: list[str]) -> int | None:
        listed = ",".join([*env_list("PATCHKIT_DISABLE"), *disabled])
        output = 2 if self.show_output else subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                self.command,
                env={**os.environ, "PATCHKIT_DISABLE": listed},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot run {self.command[0]}: {error.strerror}") from error
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Workers that outlive a run would hold its ports and devices during the next.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
