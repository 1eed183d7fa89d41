"""What the commands share: exit statuses, options, and loading the patch sets that they name."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from patchkit._cli.output import foreign_code
from patchkit._declare import PatchSet, Ref
from patchkit._env import env_list
from patchkit._errors import Contained, UsageError, describe_error
from patchkit._plan.registered import ENTRY_POINT_GROUP, installed_sets
from patchkit._plan.settings import Selection
from patchkit._suggest import did_you_mean

EXIT_OK = 0
EXIT_FINDINGS = 1
EXIT_TROUBLE = 2


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--set`` and ``--json``, which every command has."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="sets",
        metavar="SET",
        help="the name of an installed patch set, or MODULE:NAME; may be repeated "
        "(default: all installed sets)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON alone on stdout")


def load_sets(args: argparse.Namespace) -> dict[PatchSet, str]:
    """The sets named by ``--set``, or else the installed ones, each with its ``MODULE:NAME``."""
    if not args.sets:
        if sets := loadable_sets(args.complain):
            return sets
        raise UsageError(
            f"no usable patch set is installed under the entry point {ENTRY_POINT_GROUP}; "
            "name one with --set MODULE:NAME"
        )
    if os.getcwd() not in sys.path:
        # Append it, so that a stray file here cannot shadow an installed package.
        sys.path.append(os.getcwd())
    found = [{_load_set(name): name} if ":" in name else _sets_named(name) for name in args.sets]
    return {patch_set: path for sets in found for patch_set, path in sets.items()}


def loadable_sets(complain: Callable[[str], None]) -> dict[PatchSet, str]:
    """The installed sets. ``complain`` is told of each that does not load."""
    sets = {}
    for path in installed_sets(complain):
        try:
            sets[_load_set(path)] = path
        except UsageError as error:
            complain(str(error))
    return sets


def select_ids(option: str, values: list[str], ids: list[str]) -> Selection:
    """The ids and globs of an option, each of which must match one of ``ids``."""
    selection = Selection(option, env_list(option, {option: ",".join(values)}))
    for pattern in selection.unmatched(ids):
        raise UsageError(f"{option}: {pattern!r} matches no patch{did_you_mean(pattern, ids)}")
    return selection


def _sets_named(name: str) -> dict[PatchSet, str]:
    """The installed sets of this name. Another that does not load is no obstacle."""
    failures: list[str] = []
    sets = loadable_sets(failures.append)
    if named := {patch_set: path for patch_set, path in sets.items() if patch_set.name == name}:
        return named
    names = sorted({patch_set.name for patch_set in sets})
    raise UsageError(
        f"no installed set is called {name!r}{did_you_mean(name, names)}; "
        f"installed: {', '.join(names) or 'none'}; name any other as MODULE:NAME"
        + "".join(f"; {failure}" for failure in failures)
    )


def _load_set(path: str) -> PatchSet:
    if ":" not in path or (".py:" in path and os.path.isfile(path.rpartition(":")[0])):
        raise UsageError(f"a set is named as MODULE:NAME, like my.patches:PATCHES, not {path!r}")
    with foreign_code(), Contained() as loading:
        found = Ref(path).resolve()
    if loading.error is not None:
        problem = describe_error(loading.error)
        raise UsageError(f"cannot load the set {path}: {problem}") from loading.error
    if not isinstance(found, PatchSet):
        raise UsageError(f"{path} is a {type(found).__name__}, not a PatchSet")
    return found


def add_against(parser: argparse.ArgumentParser) -> None:
    """Add ``--against``."""
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        required=True,
        metavar="SRC",
        help="a source tree, a site-packages folder, a wheel, a requirement like 'host>=1.2', "
        "or a clone as git+PATH@REF; "
        "PATH@VERSION states the version of a tree that does not tell it",
    )


def add_lock(parser: argparse.ArgumentParser) -> None:
    """Add ``--lock``."""
    parser.add_argument(
        "--lock", type=typed_path, metavar="FILE", help="default: the set's own lock file"
    )


def sets_of_one_host(args: argparse.Namespace) -> list[PatchSet]:
    """The chosen sets, which must all patch one host."""
    sets = list(load_sets(args))
    hosts = sorted({patch_set.host for patch_set in sets})
    if len(hosts) > 1:
        raise UsageError(f"the sets patch different hosts ({', '.join(hosts)}); choose with --set")
    return sets


def typed_path(text: str) -> Path:
    """A path from the command line. A shell leaves the ``~`` of ``--lock=~/x`` as it is."""
    return Path(os.path.expanduser(text))


def add_fail_on(parser: argparse.ArgumentParser) -> None:
    """Add ``--fail-on``."""
    parser.add_argument(
        "--fail-on",
        choices=["broken", "drifted"],
        default="drifted",
        help="the mildest verdict that gives status 1 (default: drifted)",
    )


def exit_status(args: argparse.Namespace, verdicts: Iterable[str]) -> int:
    """The status that ``--fail-on`` asks for."""
    return EXIT_OK if {"broken", args.fail_on}.isdisjoint(map(str, verdicts)) else EXIT_FINDINGS
