"""A lock file that vllm-fl 0.1.0 wrote still opens, and tells drift from changed comments.

It holds fingerprints of ``CORE``, so neither may change.
"""

import json
from pathlib import Path

from support.processes import python
from support.toy_releases import write_files

CORE = """
LIMIT = {"low": -1.5, "high": (1 << 4, b"x", None)}

def scale(value, /, factor: int = 2, *rest, strict=False, **options):
    '''A docstring does not count.'''
    label = f"{value!r:>{factor}} é" "joined"
    try:
        with open(label) as file, options["lock"]:
            return [line[1:-1:2] for line in file if not strict or (n := len(line)) > 3 >= n]
    except (OSError, KeyError) as error:
        raise ValueError(*rest, **options) from error
    finally:
        del label

class Runner(dict, metaclass=type):
    size: int = 3

    @staticmethod
    async def step(batch):
        match batch:
            case [first, *_] | {"first": first} if first:
                yield await first
            case _:
                pass
        async for item in batch:
            batch += (lambda x=item: {k: ... for k in x})()
"""

PATCHES = """
from patchkit import Add, Patch, PatchSet, Replace, Wrap

def scale(value, /, factor=2, *rest, strict=False, **options): ...
def hook(original, *args, **kwargs): return original(*args, **kwargs)

PATCHES = PatchSet(name="demo", host="toy", patches=[
    Patch(id="scale", target="toy.core:scale", change=Replace(scale), why="x", group="both",
          versions=">=1", uses=["toy.core:LIMIT"], remove_when="y", upstream="z"),
    Patch(id="step", target="toy.core:Runner.step", change=Wrap(hook), why="x", group="both",
          uses=["toy.core:Runner"]),
    Patch(id="later", target="toy.core:LATER", change=Add(1), why="x", versions=">=2",
          requires="scale", after="step", guard=lambda context: True),
    Patch(id="absent", target="toy.core:absent", change=Wrap(hook), why="x"),
])
"""

RELEASES = {
    "1.0": CORE,
    "1.1": "# only comments differ\n" + CORE.replace("A docstring", "Another docstring"),
    "2.0": CORE.replace("[1:-1:2]", "[1:-1:3]").replace("size: int = 3", "size: int = 4"),
}


def test_format_1_gives_the_same_verdicts(tmp_path):
    files = {"demo_patches.py": PATCHES}
    files["demo.lock"] = (Path(__file__).parent / "data" / "format-1.lock").read_text()
    for version, core in RELEASES.items():
        files[f"{version}/toy-{version}.dist-info/METADATA"] = f"Name: toy\nVersion: {version}\n"
        files |= {f"{version}/toy/__init__.py": "", f"{version}/toy/core.py": core}
    write_files(tmp_path, files)
    options = ("--set", "demo_patches:PATCHES", "--lock", "demo.lock", "--against", *RELEASES)
    process = python("-m", "patchkit", "check", "--json", *options, cwd=tmp_path)
    found = {(r["id"], r["version"]): r["verdict"] for r in json.loads(process.stdout)["results"]}
    for id in ("scale", "step"):
        assert [found[id, version] for version in RELEASES] == ["ok", "ok", "drifted"]
