"""Rewrites one release's row of docs/support.md. `scripts/sweep` runs it in that environment.

python scripts/support_table.py JUNIT_XML
"""

from __future__ import annotations

import sys
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from packaging.version import Version

PAGE = Path(__file__).resolve().parents[1] / "docs" / "support.md"
PACKAGES = ("vllm", "torch", "transformers")
TESTS: tuple[str, ...] = ("listing", "dense", "sampling", "moe", "nccl", "ipc", "hybrid", "images")
TESTS += ("drafts", "sleep", "large", "refusal")
RULE = "|---" * (len(PACKAGES) + len(TESTS)) + "|"


def row(results: Path) -> str:
    passed = {
        case.attrib["name"].removeprefix("test_"): not len(case)
        for case in ElementTree.parse(results).iter("testcase")
    }
    # Without its listing test, the run died before it could say what passes.
    absent = "-" if "listing" in passed else "**no**"
    cells = [Version(version(package)).base_version for package in PACKAGES]
    cells += [{True: "yes", False: "**no**", None: absent}[passed.get(test)] for test in TESTS]
    return f"| {' | '.join(cells)} |"


def release_of(row: str) -> Version:
    return Version(row.split("|")[1])


def main() -> None:
    head, _, rows = PAGE.read_text("utf-8").partition(f"{RULE}\n")
    table = {release_of(r).release[:2]: r for r in [*rows.splitlines(), row(Path(sys.argv[1]))]}
    PAGE.write_text("\n".join([head + RULE, *map(table.__getitem__, sorted(table)), ""]), "utf-8")


if __name__ == "__main__":
    main()
