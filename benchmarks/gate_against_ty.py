"""``patchkit audit --since`` beside a type checker that is run on both releases.

    python benchmarks/gate_against_ty.py PLUGIN 0.23.0 0.26.0 --python VENV

The lines that ty flags only on the newer release, for something that raises at run time, are the
yardstick. ty knows no guards, so ``upgrades/vllm-ascend.toml`` sets aside lines that were read
and would not raise. A line counts as found if audit calls a site in the same statement broken; of a
compound statement, such as a ``def``, only the header counts. The exit status is 1 if a target is
missed.
"""

import argparse
import ast
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from gate_history import PLUGINS, audit_command

from patchkit._static.sources import find_releases

RECALL, CPU_RATIO, MEGABYTES = 0.90, 2, 1000
TY = "ty@1.5.0"  # its rules get renamed, and the lines set aside are those that this release flags
DIAGNOSTIC = re.compile(r"^(\S+\.py):(\d+):\d+: \w+\[([\w-]+)\] (.*)$", re.MULTILINE)
OVERRIDES = {"incompatible-method-override", "lost-keyword-for-regular-parameter"}
ABSTRACT = {"abstract-class-instantiation", "abstract-method-in-final-class"}
RAISES = ABSTRACT | {
    "import-not-found",
    "inconsistent-mro",
    "index-out-of-bounds",
    "invalid-base",
    "invalid-dataclass-field-order",
    "missing-argument",
    "missing-attribute",
    "missing-module-member",
    "parameter-already-assigned",
    "positional-only-parameter-as-kwarg",
    "too-many-positional-arguments",
    "unknown-argument",
}


def measured(command, folder):
    """A command's output, CPU seconds and peak megabytes."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1) or not output:
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def copy_plugin(plugin, folder):
    """Leaves only the package in ``folder``, so that ty meets no project settings."""
    if plugin.is_dir():
        return shutil.copytree(plugin, folder / plugin.name)
    with zipfile.ZipFile(plugin) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    return max(folder.iterdir(), key=lambda package: len(list(package.rglob("*.py"))))


def copy_release(version, folder):
    [release] = find_releases([f"vllm=={version}"], "vllm", print)
    with release.open() as tree:
        for path in tree.python_files("vllm"):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(tree.read(path))
    return folder


def statement_at(file, line):
    """The innermost statement around a line, and its own lines."""
    for node in reversed(list(ast.walk(ast.parse(file.read_bytes())))):
        if isinstance(node, ast.stmt):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first <= line <= node.end_lineno:
                last = node.body[0].lineno - 1 if hasattr(node, "body") else node.end_lineno
                return node, range(first, max(line, last) + 1)
    return None, range(line, line + 1)


def parameters(function):
    return [each.arg for each in function.args.args + function.args.kwonlyargs][1:]


def parameters_differ(function, message, source):
    """Whether an override differs from the method that ty names in more than types."""
    named = re.search(r"(\w+)\.(\w+)`$", message)
    if not named or not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    texts = (file.read_bytes() for file in source.rglob("*.py"))
    return any(
        parameters(method) != parameters(function)
        for text in texts
        if f"class {named[1]}".encode() in text
        for cls in ast.walk(ast.parse(text))
        if isinstance(cls, ast.ClassDef) and cls.name == named[1]
        for method in cls.body
        if getattr(method, "name", None) == named[2]
    )


def newly_raising(before, after, root, source):
    known = {found[:3] for found in DIAGNOSTIC.findall(before)}
    lines = {}
    for file, line, rule, message in DIAGNOSTIC.findall(after):
        if (file, line, rule) in known:
            continue
        node, _ = statement_at(root / file, int(line))
        if (
            rule in RAISES
            or "values to unpack" in message
            or (rule in OVERRIDES and parameters_differ(node, message, source))
        ):
            lines.setdefault((file, int(line)), (rule, message))
    return lines


def is_found(file, line, rule, message, root, broken):
    if rule in ABSTRACT:  # ty points at the call, and audit at the class
        cls, method = re.findall(r"`(\w+)`", message)[:2]
        places = [site for site in broken if method in site["target"] + site["message"]]
        nodes = (statement_at(root / site["file"], site["line"])[0] for site in places)
        if any(getattr(node, "name", None) == cls for node in nodes):
            return True
    _, lines = statement_at(root / file, line)
    return any(site["file"] == file and site["line"] in lines for site in broken)


def print_sample(broken, size, seed, root):
    ordered = sorted(broken, key=lambda site: (site["file"], site["line"], site["target"]))
    for site in random.Random(seed).sample(ordered, min(size, len(ordered))):
        code = (root / site["file"]).read_bytes().splitlines()[site["line"] - 1].decode()
        print("{file}:{line}: {kind} {target}\n  {message}".format(**site))
        print(f"  > {code.strip()}")


def compare(options, folder):
    root = folder / "plugin"
    package = copy_plugin(options.plugin.resolve(), root).name
    sources = [copy_release(version, folder / version) for version in (options.old, options.new)]
    ty = options.ty or subprocess.check_output(  # the program itself, so that uvx is not timed
        ["uvx", "--from", TY, "sh", "-c", "command -v ty"], text=True
    )
    check = [ty.strip(), "check", package, "--python", os.path.abspath(options.python)]
    check += ["--output-format", "concise", "--extra-search-path"]
    outputs, seconds, peaks = zip(*(measured([*check, str(s)], root) for s in sources), strict=True)
    report, cpu, peak = measured(audit_command(root, package, options.old, options.new), root)

    broken = [site for site in json.loads(report)["sites"] if site["verdict"] == "broken"]
    for site in broken:
        site["file"] = os.path.relpath(root / site["file"], root)
    aside = {
        (f"{package}/{place.split(':')[0]}", int(line))
        for entry in PLUGINS["vllm-ascend"]["aside"]
        if entry["run"] == [package, options.old, options.new]
        for place in entry["at"]
        for line in place.split(":")[1].split(",")
    }
    flagged = newly_raising(*outputs, root, sources[1])
    lines = {place: why for place, why in flagged.items() if place not in aside}
    if not lines:
        sys.exit("ty finds nothing new that would raise")
    missed = [place for place, why in lines.items() if not is_found(*place, *why, root, broken)]
    for place in missed:
        print("missed {}:{}: {}: {:.160}".format(*place, *lines[place]))
    print_sample(broken, options.sample, options.seed, root)

    found = len(lines) - len(missed)
    print(f"ty flags {len(flagged)} new lines; {len(flagged) - len(lines)} would not raise")
    print(f"audit finds {found} of {len(lines)} ({found / len(lines):.0%}), in {len(broken)} sites")
    print(f"ty, both releases  {sum(seconds):6.1f} s CPU {max(peaks):6.0f} MB")
    print(f"audit              {cpu:6.1f} s CPU {peak:6.0f} MB  ({cpu / sum(seconds):.2f} x ty)")
    return found >= RECALL * len(lines) and cpu <= CPU_RATIO * sum(seconds) and peak < MEGABYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plugin", type=Path, help="a package's folder, or a wheel")
    parser.add_argument("old", help="the vLLM release that the plugin was written for")
    parser.add_argument("new", help="a later release")
    parser.add_argument("--python", required=True, help="an environment with vLLM's dependencies")
    parser.add_argument("--ty", help=f"the program to run; by default uvx provides {TY}")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="print N broken sites")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if compare(parser.parse_args(), Path(folder).resolve()) else 1


if __name__ == "__main__":
    sys.exit(main())
