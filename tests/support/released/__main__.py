"""``python -m support.released plain|vllm RECORD OUT`` writes half of the surface to OUT.

RECORD is a release's folder. Its lock file is read, or written if it has none yet.
"""

import json
import os
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from support.released import commands, demo, flags, names

VARIABLE = r"(PATCHKIT|VLLM_FL|FLAGGEMS)_\w+|USE_FLAGGEMS|VLLM_VERSION"


def plain(record):
    lock = record / "demo.lock"
    if not lock.exists():
        commands.run("patchkit", "lock", *commands.SET, "--lock", str(lock), "--against", "1.0")
    return {
        "names": names.exported("patchkit", "patchkit.testing", "vllm_fl"),
        "entry points": {f"{e.group} {e.name}": [] for e in distribution("vllm-fl").entry_points},
        "flags": flags.flags("patchkit", commands.entry_point("patchkit"))
        | flags.flags("vllm-fl", commands.entry_point("vllm-fl")),
        "variables": {name: [] for name in names.strings_in_source(VARIABLE)}
        | commands.patchkit_effects(),
        "patch ids": commands.patch_ids(),
        "lock file": commands.meaning_of_lock(lock),
        "JSON": commands.doctor_json() | commands.patchkit_json(),
    }


def vllm(record):
    stored = record / "vllm.json"
    released = json.loads(stored.read_text())["class paths"] if stored.exists() else ()
    return {
        "JSON": commands.operator_json(),
        "variables": commands.operator_effects(),
        "names": names.exported("vllm_fl.ops", "vllm_fl.weight_transfer"),
        "class paths": names.class_paths(released),
    }


if __name__ == "__main__":
    observe = {"plain": plain, "vllm": vllm}[sys.argv[1]]
    record, out = (Path(argument).resolve() for argument in sys.argv[2:])
    for name in [name for name in os.environ if name.startswith(("PATCHKIT_", "VLLM_FL_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        demo.write(Path(folder))
        os.chdir(folder)
        sys.path += [folder, f"{folder}/1.0"]
        os.environ.update(
            PATCHKIT_STATUS_DIR=folder, VLLM_CACHE_ROOT=folder, VLLM_FL_PLATFORM="cpu"
        )
        out.write_text(json.dumps(observe(record), indent=1) + "\n")
