"""A host in three releases, a patch set and a hand-made patch, for the commands to work on.

The stored lock files hold fingerprints of ``CORE``. Add to this file, and change nothing in it.
"""

from pathlib import Path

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


def write(folder: Path):
    files = {
        "demo_patches.py": PATCHES,
        "plugin/__init__.py": "import toy.core\nfrom toy.core import gone\ntoy.core.LIMIT = 1\n",
        "no_torch/torch.py": "raise ImportError('no torch here')\n",
    }
    for version, core in RELEASES.items():
        files[f"{version}/toy-{version}.dist-info/METADATA"] = f"Name: toy\nVersion: {version}\n"
        files[f"{version}/toy/__init__.py"] = ""
        files[f"{version}/toy/core.py"] = core
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
