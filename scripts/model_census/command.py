"""Compares a tiny checkpoint of each architecture with transformers, and writes docs/census.md.

The exit status is 1 if any is WRONG, CRASHED or STALE, or if a full run finds that under 90% of
those that can be built follow transformers.
"""

from __future__ import annotations

import argparse
import difflib
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from model_census import architectures, engine, page
from model_census.trial import Trial
from model_census.verdicts import Result

LEAST_SHARE = 0.9


def main(argv: list[str] | None = None) -> int:
    known = architectures.names()
    args = _arguments(argv, known)
    results = []
    for result in _run(list(dict.fromkeys(args.names)) or known, args.jobs, args.keep):
        print(f"{result.architecture}: {result.verdict.value}. {result.detail}", flush=True)
        results.append(result)
    rows = {r.architecture: r for r in [*page.read(args.page), *results] if r.architecture in known}
    page.write(args.page, rows.values())
    print(page.totals(results))
    too_few = not args.names and page.share(results) < LEAST_SHARE
    return int(too_few or any(result.verdict.fails for result in results))


def _arguments(argv: list[str] | None, known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/census", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="ARCHITECTURE", help="run only these, and update their rows")
    add("--jobs", type=int, default=1, metavar="N", help="how many to run at once (default 1)")
    add("--keep", type=Path, metavar="FOLDER", help="keep the checkpoints and logs here")
    add("--page", type=Path, default=page.PAGE, metavar="FILE", help="write here instead")
    args = parser.parse_args(argv)
    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {args.jobs}")
    if not args.page.parent.is_dir():
        parser.error(f"--page needs a folder that exists, not {args.page.parent}")
    for name in args.names:
        if name not in known:
            (closest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            parser.error(f"vLLM and transformers share no {name}; the closest is {closest}")
    return args


def _run(names: list[str], jobs: int, keep: Path | None) -> Iterator[Result]:
    engine.preload()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(partial(_try, keep=keep), names)


def _try(architecture: str, keep: Path | None) -> Result:
    with tempfile.TemporaryDirectory(prefix="fl-") as folder:
        return Trial(architecture, (keep or Path(folder)) / architecture).run()
