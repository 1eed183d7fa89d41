"""``patchkit audit --since`` on the day before each of several plugins' vLLM upgrades.

    python benchmarks/gate_history.py CLONE... [--misses] [--alarms] [--finished] [--fix]

``upgrades/PLUGIN.toml`` lists the fixes that each upgrade needed. This audits the parent of each
commit that one of the clones has, and counts the fixes that were foretold. The exit status is 1 if
a target is missed. It needs Python 3.11 or later.

The labels are model-labelled, from each commit and the source of both releases, without `audit`.
A fix is one kind of repair, in the package, that one upstream change forced, however many places it
touches. Tuning, dropped workarounds and imports for type checkers alone are left out.

  category  "behaviour" where the names, parameters and results that the plugin uses look the same
  names     what changed upstream; unless it is behaviour, a finding must name one of them
  at        the places at fault in the commit's parent. "A or B" is one place that can be reported
            at either. There are none where the fix is all new code, which counts as a miss
  unseen    why the change is not between the two releases; such fixes are counted apart
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import tomllib

PLUGINS = {
    file.stem: tomllib.loads(file.read_text(encoding="utf-8"))
    for file in sorted(Path(__file__).with_name("upgrades").glob("*.toml"))
}
BROKEN, DRIFTED = 0.85, 0.50
NO_PATCHES = 'import patchkit\nPATCHES = patchkit.PatchSet(name="none", host="vllm", patches=[])\n'


def audit_command(folder, package, old, new):
    """To be run in ``folder``. It names an empty set, since an installed one can mend a fault."""
    Path(folder, "no_patches.py").write_text(NO_PATCHES)
    releases = ["--since", f"vllm=={old}", "--against", f"vllm=={new}"]
    options = ["--host", "vllm", "--set", "no_patches:PATCHES", "--json", *releases]
    return [sys.executable, "-m", "patchkit", "audit", package, *options]


@contextmanager
def exported(clone, commit, package):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", clone, "archive", commit, package])
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        yield Path(folder)


def audit(folder, package, upgrade, *options):
    command = [*audit_command(folder, package, upgrade["old"], upgrade["new"]), *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(f"audit failed on {upgrade['commit']}: {done.stderr}")
    sites = json.loads(done.stdout)["sites"]
    for site in sites:
        site["file"] = os.path.relpath(folder / site["file"], folder / package)
    return sites


def is_at(site, place):
    file, first, last = re.fullmatch(r"(.+):(\d+)(?:-(\d+))?", place).groups()
    return site["file"] == file and int(first) <= site["line"] <= int(last or first)


def foretells(site, fix, place):
    if not is_at(site, place):
        return False
    if fix["category"] == "behaviour":
        return site["verdict"] in ("broken", "drifted")
    said = f"{site['target']} {site['message']}"
    named = any(re.search(rf"\b{re.escape(name)}\b", said) for name in fix["names"])
    return site["verdict"] == "broken" and named


def is_foretold(fix, sites):
    places = [lines for place in fix["at"] for lines in place.split(" or ")]
    return any(foretells(site, fix, place) for site in sites for place in places)


def show(title, site):
    print(f"  {title}: {site['file']}:{site['line']} {site['message'].splitlines()[0]}")


def imports(folder):
    files = {path: ast.parse(path.read_bytes()) for path in folder.rglob("*.py")}
    return {
        (path.relative_to(folder), node.module, alias.name)
        for path, tree in files.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }


def try_fixes(parent, finished, package, upgrade, before, count):
    """Holds each import that ``--fix`` writes against those that the maintainers wrote."""
    old = imports(parent)
    after = audit(parent, package, upgrade, "--fix")
    mended = Counter(s["kind"] for s in before if s["verdict"] == "broken")
    mended -= Counter(s["kind"] for s in after if s["verdict"] == "broken")
    count["overrides fixed"] += mended["override"]
    theirs = {entry[1:] for entry in imports(finished)}
    for file, module, name in sorted(imports(parent) - old):
        agrees = (module, name) in theirs
        count["imports fixed as the maintainers did" if agrees else "imports fixed otherwise"] += 1
        if not agrees:
            print(f"  fixed otherwise: {file}: from {module} import {name}")


def replay(clone, package, upgrade, options, count):
    print("{commit}, {old} to {new}".format(**upgrade), flush=True)
    with (
        exported(clone, f"{upgrade['commit']}^", package) as parent,
        exported(clone, upgrade["commit"], package) as finished,
    ):
        sites = audit(parent, package, upgrade)
        for fix in upgrade["fix"]:
            group = "behaviour" if fix["category"] == "behaviour" else "names"
            group = "unseen" if "unseen" in fix else group
            count[group] += 1
            count[f"{group} foretold"] += (found := is_foretold(fix, sites))
            if options.misses and not found and group != "unseen":
                print(f"  missed {fix['category']}: {fix['note']} {fix['at'] or 'new code'}")
        places = [p for fix in upgrade["fix"] for place in fix["at"] for p in place.split(" or ")]
        for site in sites:
            count[f"sites {site['verdict']}"] += 1
            if site["verdict"] == "broken" and not any(is_at(site, place) for place in places):
                count["sites broken, and in no label"] += 1
                if options.alarms:
                    show("in no label", site)
        if options.finished:
            left = [s for s in audit(finished, package, upgrade) if s["verdict"] == "broken"]
            count["finished upgrades that " + ("fail" if left else "pass")] += 1
            for site in left:
                show("still broken", site)
        if options.fix:
            try_fixes(parent, finished, package, upgrade, sites, count)


def has_commit(clone, commit):
    command = ["git", "-C", clone, "cat-file", "-e", commit]
    return subprocess.run(command, capture_output=True).returncode == 0


def report(title, count):
    """Prints the counts, and returns whether they meet the targets."""
    print(f"\n{title}")
    shares = {}
    for group in ("names", "behaviour", "unseen"):
        total, found = count.pop(group, 0), count.pop(f"{group} foretold", 0)
        shares[group] = found / total if total else 1
        print(f"  {group}: {found} of {total} foretold ({shares[group]:.0%})" * bool(total))
    print(*(f"  {name}: {number}" for name, number in sorted(count.items())), sep="\n")
    return shares["names"] >= BROKEN and shares["behaviour"] >= DRIFTED


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("clones", nargs="+", metavar="CLONE", help="a plugin's clone, with its history")
    add("--misses", action="store_true", help="list the fixes that were not foretold")
    add("--alarms", action="store_true", help="list the broken sites that no label covers")
    add("--finished", action="store_true", help="also audit each commit itself")
    add("--fix", action="store_true", help="also run --fix, and compare it with the commit")
    add("--only", nargs="+", metavar="COMMIT", help="replay just these upgrades")
    options = parser.parse_args()
    counts = {}
    for name, labels in PLUGINS.items():
        for upgrade in labels["upgrade"]:
            clone = next((c for c in options.clones if has_commit(c, upgrade["commit"])), None)
            if clone and upgrade["commit"] in (options.only or [upgrade["commit"]]):
                replay(
                    clone, labels["package"], upgrade, options, counts.setdefault(name, Counter())
                )
    if not counts:
        sys.exit("none of the clones has a labelled commit")
    total = sum(counts.values(), Counter())
    for name, count in counts.items():
        report(name, count)
    return 0 if report("all", total) else 1


if __name__ == "__main__":
    sys.exit(main())
