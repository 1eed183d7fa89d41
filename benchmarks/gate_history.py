"""``patchkit audit --since`` on the day before each of vllm-ascend's vLLM upgrades.

    python benchmarks/gate_history.py CLONE [--misses]

``gate_history.toml`` lists the fixes that each upgrade needed. This audits the parent of each
commit, and counts the fixes that were foretold. The exit status is 1 if a target is missed. It
needs Python 3.11 or later.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

LABELS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PACKAGE = "vllm_ascend"
BROKEN, DRIFTED = 0.85, 0.50
NO_PATCHES = 'import patchkit\nPATCHES = patchkit.PatchSet(name="none", host="vllm", patches=[])\n'


def audit_command(folder, package, old, new):
    """To be run in ``folder``. It names an empty set, since an installed one can mend a fault."""
    Path(folder, "no_patches.py").write_text(NO_PATCHES)
    releases = ["--since", f"vllm=={old}", "--against", f"vllm=={new}"]
    options = ["--host", "vllm", "--set", "no_patches:PATCHES", "--json", *releases]
    return [sys.executable, "-m", "patchkit", "audit", package, *options]


def audit_parent(clone, upgrade):
    with tempfile.TemporaryDirectory() as folder:
        export = ["git", "-C", clone, "archive", f"{upgrade['commit']}^", PACKAGE]
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(export), check=True)
        command = audit_command(folder, PACKAGE, upgrade["old"], upgrade["new"])
        audit = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        if audit.returncode not in (0, 1) or not audit.stdout:
            sys.exit(f"audit ended with status {audit.returncode} on {upgrade['commit']}")
        sites = json.loads(audit.stdout)["sites"]
        for site in sites:
            site["file"] = os.path.relpath(Path(folder, site["file"]), Path(folder, PACKAGE))
        return sites


def foretells(site, fix, place):
    file, first, last = re.fullmatch(r"(.+):(\d+)(?:-(\d+))?", place).groups()
    if site["file"] != file or not int(first) <= site["line"] <= int(last or first):
        return False
    if fix["category"] == "behaviour":
        return site["verdict"] in ("broken", "drifted")
    said = f"{site['target']} {site['message']}"
    named = any(re.search(rf"\b{re.escape(name)}\b", said) for name in fix["names"])
    return site["verdict"] == "broken" and named


def places_found(fix, sites):
    return [
        any(foretells(site, fix, lines) for site in sites for lines in place.split(" or "))
        for place in fix["at"]
    ]


def share(title, results):
    """Prints one row, and returns the share of fixes that were found in at least one place."""
    found, places = sum(map(any, results)), [hit for result in results for hit in result]
    part = found / len(results) if results else 0
    print(f"{title:32}{found:4} of {len(results):<4}{part:5.0%}{sum(places):8} of {len(places)}")
    return part


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clone", help="a clone of vllm-ascend, with its history")
    parser.add_argument("--misses", action="store_true", help="list the fixes not foretold")
    parser.add_argument("--only", nargs="+", metavar="COMMIT", help="replay just these upgrades")
    options = parser.parse_args()

    results, unseen = {}, []
    for upgrade in LABELS["upgrade"]:
        if options.only and upgrade["commit"] not in options.only:
            continue
        sites = audit_parent(options.clone, upgrade)
        for fix in upgrade["fix"]:
            found = places_found(fix, sites)
            (unseen if "unseen" in fix else results.setdefault(fix["category"], [])).append(found)
            if options.misses and not any(found) and "unseen" not in fix:
                print("missed {commit} ({old} to {new})".format(**upgrade), end=" ")
                print(f"{fix['category']}: {fix['note']}\n  {', '.join(fix['at']) or 'new code'}")

    print(f"{'':32}{'fixes':>8}{'places':>21}")
    behaviour = results.pop("behaviour", [])
    for category in sorted(results):
        share(category, results[category])
    broken = share("all of these, as broken", [each for rows in results.values() for each in rows])
    drifted = share("behaviour, as drifted or broken", behaviour)
    share("  without all-new code", [places for places in behaviour if places])
    share("not between the two releases", unseen)
    return 0 if broken >= BROKEN and drifted >= DRIFTED else 1


if __name__ == "__main__":
    sys.exit(main())
