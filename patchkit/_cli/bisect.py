"""``patchkit bisect``: which patches make a command fail."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from patchkit._cli.bisection import (
    Flaky,
    OutOfRuns,
    Trials,
    also_disabled,
    ever_smaller_causes,
    needs_of,
    next_smaller,
    with_needs,
    without,
)
from patchkit._cli.options import EXIT_FINDINGS, EXIT_OK, load_sets, select_ids
from patchkit._cli.output import print_json, say
from patchkit._cli.planning import plan_sets
from patchkit._declare import Patch
from patchkit._errors import UsageError
from patchkit._plan import Verdict


class _Answer(NamedTuple):
    outcome: str
    culprits: frozenset[str] = frozenset()
    remark: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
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
    parser.add_argument(
        "--confirm",
        type=int,
        default=3,
        metavar="N",
        help="repeat the runs that the answer rests on this often (default: 3)",
    )
    parser.add_argument(
        "--max-runs", type=int, default=100, metavar="N", help="give up after N runs (default: 100)"
    )
    parser.add_argument("--show-output", action="store_true", help="show CMD's output on stderr")
    parser.add_argument("command", nargs="+", metavar="CMD", help="the command, after --")


def run(args: argparse.Namespace) -> int:
    """Run the command."""
    if args.timeout is not None and not args.timeout > 0:
        raise UsageError(f"--timeout takes a positive number of seconds, not {args.timeout}")
    if args.confirm < 0:
        raise UsageError(f"--confirm takes 0 or more, not {args.confirm}")
    if args.max_runs < 1:
        raise UsageError(f"--max-runs takes 1 or more, not {args.max_runs}")
    rows = plan_sets(load_sets(args))
    # Guards and ranges are left to CMD, which may have another environment than this command.
    patches = [row.patch for row in rows if row.status is not Verdict.DISABLED]
    needs = needs_of(patches)
    keep = select_ids("--keep", args.keep, [row.patch.id for row in rows])
    required = with_needs((p.id for p in patches if p.required or keep.match(p.id)), needs)
    suspects = list(dict.fromkeys(patch.id for patch in patches if patch.id not in required))
    needs = {id: [other for other in needs[id] if other in suspects] for id in suspects}
    trials = Trials(args.command, suspects, args.timeout, args.show_output, args.max_runs)

    outcome, found, remark = _search(trials, needs, args.confirm)
    culprits = [id for id in suspects if id in found]
    message = {
        "passes": "The command passes with all patches on: nothing to find.",
        "always-fails": _always_fails(required),
        "found": "\n".join(filter(None, [_verdict(culprits, patches), remark])),
    }.get(outcome)
    if args.json:
        print_json(culprits=culprits, outcome=outcome, kept_on=sorted(required), runs=trials.runs)
    if message is None:
        raise UsageError(remark)
    (say if args.json else print)(message)
    return EXIT_OK if outcome == "passes" else EXIT_FINDINGS


def _search(trials: Trials, needs: dict[str, list[str]], repeats: int) -> _Answer:
    try:
        everything, nothing = frozenset(trials.suspects), frozenset[str]()
        if not trials.fails(everything):
            trials.repeat(everything, repeats)
            return _Answer("passes")
        if trials.fails(nothing):
            trials.repeat(nothing, repeats)
            return _Answer("always-fails")
        return _confirmed_cause(trials, needs, repeats)
    except Flaky as patches:
        remark = f"the command is flaky: it both passed and failed with the same {patches}"
        return _Answer("flaky", remark=f"{remark}; make it fail every time, as by looping in it")
    except OutOfRuns:
        remark = f"no confirmed answer after {trials.runs} runs; --max-runs allows more"
        return _Answer("gave-up", remark=remark)


def _confirmed_cause(trials: Trials, needs: dict[str, list[str]], repeats: int) -> _Answer:
    confirmed: frozenset[str] = frozenset()
    try:
        for cause in ever_smaller_causes(trials.suspects, needs, trials.fails):
            # Repeat each set back to back, which exposes a command that fails every other time.
            for patches in (cause, *next_smaller(cause, needs)):
                trials.repeat(patches, repeats)
            confirmed = cause
        rest = without(trials.suspects, confirmed, needs)
        if not trials.fails(rest):
            return _Answer("found", confirmed)
        trials.repeat(rest, repeats)
        remark = "It fails that way too, so there is another cause: set that and bisect again."
    except OutOfRuns:
        if not confirmed:
            raise
        remark = "--max-runs ended the search for other causes."
    return _Answer("found", confirmed, remark)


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
    return "\n".join([*lines, f"To go without: PATCHKIT_DISABLE={also_disabled(culprits)}"])
