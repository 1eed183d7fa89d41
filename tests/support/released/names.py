"""Public names and their signatures, and the classes that a configuration names by path."""

import ast
import dataclasses
import enum
import importlib
import importlib.util
import inspect
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

from support.released import NEEDS

PACKAGES = ("patchkit", "vllm_fl", "vllm_fl_patches")
PROTOCOLS = ("__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__")
LITERALS = (type(None), bool, int, float, str, tuple)


def exported(*modules):
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            found |= describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def describe(path, value):
    if isinstance(value, tuple):
        return {path: [f"holds {item!r}" for item in value]}
    if not inspect.isclass(value):
        return {path: _signature(value) if callable(value) else []}
    public = [b for b in value.__mro__[1:-1] if issubclass(b, BaseException) or b is str]
    found = {path: [f"is a {base.__name__}" for base in public]}
    if issubclass(value, enum.Enum):
        return found | {f"{path}.{member.name}": [f"is {member.value!r}"] for member in value}
    if not issubclass(value, BaseException):
        found[path] += _signature(value)
    if dataclasses.is_dataclass(value):
        found |= {f"{path}.{f.name}": [] for f in dataclasses.fields(value) if f.name[0] != "_"}
    ours = [base for base in value.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    for name in sorted({name for base in ours for name in vars(base)}):
        if not name.startswith("_") or name in PROTOCOLS:
            member = getattr(value, name)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            found[f"{path}.{name}"] = _signature(member) if is_method else []
    return found


def _signature(function):
    facts = []
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            facts.append(f"takes any {p.kind.description} arguments")
            continue
        name = f"argument {position}" if p.kind is p.POSITIONAL_ONLY else p.name
        if p.kind is not p.KEYWORD_ONLY:
            facts.append(f"takes {name} at position {position}")
        if p.kind is not p.POSITIONAL_ONLY:
            facts.append(f"takes {name} by keyword")
        if p.default is p.empty:
            facts.append(f"{NEEDS}{name}")
        elif isinstance(p.default, LITERALS):
            facts.append(f"{name} defaults to {getattr(p.default, 'value', p.default)!r}")
    return facts


def strings_in_source(pattern):
    """The string constants of our packages that match as a whole; prose and comments do not."""
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in PACKAGES]
    return sorted(
        {
            node.value
            for folder in folders
            for file in folder.rglob("*.py")
            for node in ast.walk(ast.parse(file.read_bytes()))
            if isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and re.fullmatch(pattern, node.value)
        }
    )


def class_paths(released):
    """The classes that we hand to vLLM by path, and those that ``released`` did."""
    handed = strings_in_source(r"vllm_fl\.[\w.]+\.\w+(Platform|Worker|Backend)")
    importlib.import_module("vllm.config")  # which resolves the platform, before the stand-ins
    for needs_a_driver in ("torch_npu", "vllm._C_stable_libtorch"):
        sys.modules[needs_a_driver] = mock.MagicMock(__spec__=ModuleSpec(needs_a_driver, None))
    found = {}
    for path in sorted({*handed, *released}):
        module, _, name = path.rpartition(".")
        try:
            bases = getattr(importlib.import_module(module), name).__mro__
        except (ImportError, AttributeError) as error:
            if path not in released:
                raise
            found[path] = [f"{NEEDS}what is not there: {error}"]
        else:
            theirs = [base.__name__ for base in bases if base.__module__.startswith("vllm.")]
            # Which of its two CUDA platforms vLLM takes depends on the machine.
            found[path] = [f"is a {base}" for base in theirs if "Nvml" not in base]
    return found
