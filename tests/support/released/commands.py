"""Runs the commands in a folder that holds the demo, and says what came out."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.metadata import distribution
from unittest import mock

from support.released import demo

SET = ("--set", "demo_patches:PATCHES")
EVERY_RELEASE = ("--against", *demo.RELEASES)
APPLY = "import toy.core, demo_patches, patchkit; patchkit.Engine(demo_patches.PATCHES).apply()"


def entry_point(program):
    return distribution("vllm-fl").entry_points.select(group="console_scripts")[program].load()


def run(program, *arguments, **variables):
    """The exit status, and the JSON on stdout."""
    with redirect_stdout(io.StringIO()) as out, mock.patch.dict(os.environ, variables):
        status = entry_point(program)([arguments[0], "--json", *arguments[1:]])
    return status, json.loads(out.getvalue() or "null")


def fields(value, path=""):
    """Every field's path, and its type unless it is null."""
    found = {f"has {path}"} if path else set()
    if path and value is not None:
        found.add(f"{path} is a {type(value).__name__}")
    if isinstance(value, list):
        found = found.union(*(fields(item, f"{path}[]") for item in value))
    elif isinstance(value, dict):
        found = found.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))
    return found


def json_fields(*command, **variables):
    status, document = run(*command, **variables)
    return [f"exits with {status}", f"has schema {document['schema']}", *sorted(fields(document))]


def patchkit_json():
    exec(APPLY)  # for `status` to show
    culprit = "import os, sys; sys.exit('later' not in os.environ['PATCHKIT_DISABLE'])"
    commands = [
        ("list", *SET),
        ("explain", "later", *SET),
        ("explain", "scale", *SET),
        ("status",),
        ("lock", *SET, "--lock", "new.lock", "--against", "1.0"),
        ("check", *SET, "--lock", "new.lock", *EVERY_RELEASE),
        ("audit", "plugin", "--host", "toy", *EVERY_RELEASE),
    ]
    found = {" ".join(["patchkit", *c]): json_fields("patchkit", *c) for c in commands}
    bisect = ("bisect", *SET, "--", sys.executable, "-S", "-c", culprit)
    return found | {"patchkit bisect": json_fields("patchkit", *bisect)}


def doctor_json():
    """Without torch it is quick, and has a finding to show."""
    with mock.patch.object(sys, "path", [os.path.abspath("no_torch"), *sys.path]):
        return {"vllm-fl doctor": json_fields("vllm-fl", "doctor")}


def operator_json():
    small = ("--dtype", "float32", "--hidden-size", "64")
    return {
        "vllm-fl ops": json_fields("vllm-fl", "ops", *small, VLLM_FL_TRIAL="0"),
        "vllm-fl selftest": json_fields("vllm-fl", "selftest", *small),
    }


def patch_ids():
    _, listed = run("patchkit", "list", "--set", "vllm_fl_patches:PATCHES")
    return {patch["id"]: [f"is in the set {patch['set']}"] for patch in listed["patches"]}


def meaning_of_lock(path):
    shutil.copy(path, "stored.lock")
    _, checked = run("patchkit", "check", *SET, "--lock", "stored.lock", *EVERY_RELEASE)
    _, locked = run("patchkit", "lock", *SET, "--lock", "stored.lock", "--against", "1.0")
    return {
        "check": [f"{r['id']} is {r['verdict']} on {r['version']}" for r in checked["results"]],
        "lock": [f"{s['symbol']} is {s['outcome']}" for s in locked["symbols"]],
    }


def patchkit_effects():
    """What setting each variable does."""
    found = {}
    for name, value in dict(
        DISABLE="s*", ONLY="absent", FORCE="later", HOST_VERSION="toy=2"
    ).items():
        _, listed = run("patchkit", "list", *SET, **{f"PATCHKIT_{name}": value})
        found[f"PATCHKIT_{name}={value}"] = [f"{p['id']} {p['status']}" for p in listed["patches"]]

    def python(code, **variables):
        environment = {**os.environ, **{f"PATCHKIT_{k}": v for k, v in variables.items()}}
        command = [sys.executable, "-c", f"import sys; sys.path.append('1.0'); {code}"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    raised = python(APPLY, STRICT="1").stderr.splitlines()[-1].partition(":")[0]
    found["PATCHKIT_STRICT=1"] = [f"raises {raised.rpartition('.')[2]}"]
    log = "import patchkit; patchkit.get_logger('mine').debug('said', count=1)"
    line = json.loads(python(log, LOG_LEVEL="debug", LOG_FORMAT="json").stderr)
    found["PATCHKIT_LOG_LEVEL=debug PATCHKIT_LOG_FORMAT=json"] = sorted(fields(line))
    count = f"{APPLY}; import glob; print(len(glob.glob('reports/*/*')) > 0)"
    os.mkdir("reports")
    for publish in "01":
        written = python(count, STATUS=publish, STATUS_DIR="reports").stdout.strip()
        found[f"PATCHKIT_STATUS={publish} PATCHKIT_STATUS_DIR"] = [f"writes there: {written}"]
    return found


def operator_effects():
    settings = [
        dict(VLLM_FL_PREFER="nonsense"),
        dict(VLLM_FL_PREFER="reference"),
        dict(VLLM_FL_PER_OP="rms_norm=flagos"),
        dict(VLLM_FL_PER_OP="rms_norm=flagos", VLLM_FL_STRICT="1"),
        dict(VLLM_FL_FLAGOS_WHITELIST="rms_norm"),
        dict(VLLM_FL_FLAGOS_WHITELIST="rms_norm", VLLM_FL_FLAGOS_BLACKLIST="silu_and_mul"),
    ]
    found = {}
    for variables in settings:
        status, _ = run("vllm-fl", "ops", VLLM_FL_TRIAL="0", **variables)
        found[" ".join(map("=".join, variables.items()))] = [f"vllm-fl ops exits with {status}"]
    return found
