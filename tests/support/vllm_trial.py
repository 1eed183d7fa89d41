"""Tries the checks on the installed vLLM, with the imported package as the truth.

Run as a script, it prints its counts as JSON. It is a process of its own because it imports much
of vLLM, and one process because that import is slow.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import random
import sys
from collections import Counter
from pathlib import Path
from types import FunctionType, ModuleType

from patchkit import Patch, Replace
from patchkit._checks import objects, rules
from patchkit._checks.bytecode import nested, self_use
from patchkit._declare import Target
from patchkit._runtime.applying.checks import check_patch
from patchkit._static.parsing.excerpt import excerpt
from patchkit._static.parsing.fingerprint import fingerprint
from patchkit._static.sources import find_releases
from patchkit._static.symbols import classes
from patchkit._static.symbols.releases import read

ENTRANCES = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.deepseek_v2",
)
SAMPLE = {"global": 1000, "member": 1000, "absent global": 250, "absent member": 250}


def is_vllm(name):
    return isinstance(name, str) and name.partition(".")[0] == "vllm"


def own_classes(modules):
    return [
        (module.__name__, value)
        for module in modules
        for name, value in list(vars(module).items())
        if type(value) is not ModuleType
        and issubclass(type(value), type)
        and (value.__module__, value.__qualname__) == (module.__name__, name)
    ]


def written_function(member):
    """The function as its author wrote it, under any descriptors and decorators."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    if type(member) is not FunctionType:
        return None
    member = inspect.unwrap(member)
    is_written = type(member) is FunctionType and "/vllm/" in member.__code__.co_filename
    return member if is_written else None


def copy_of(member, function, code):
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return type(member)(copy) if type(member) in (property, classmethod, staticmethod) else copy


def renamed(names, old):
    return tuple("_no_such_name" if name == old else name for name in names)


def refusals(target, cls, member, function, code):
    value = copy_of(member, function, code)
    patch = Patch(id="copy", target=str(target), change=Replace(value), why="A trial.")
    return check_patch(patch, target, cls, member, {}, added=set(), host="vllm")


def methods(found_classes):
    for module, cls in found_classes:
        for name, member in list(vars(cls).items()):
            if name.isidentifier() and (function := written_function(member)):
                yield Target(module, (cls.__name__, name)), cls, member, function


def try_copies(found_methods):
    """No copy may be refused, and a copy with a name changed must be."""
    counts, wrong = Counter(), []
    for target, cls, member, function in found_methods:
        code = function.__code__
        counts["copies"] += 1
        wrong += [f.message for f in refusals(target, cls, member, function, code)]
        if code.co_argcount > max(code.co_posonlyargcount, 1) and not code.co_cellvars:
            last = code.co_varnames[code.co_argcount - 1]
            changed = code.replace(co_varnames=renamed(code.co_varnames, last))
            counts["renamed parameters"] += 1
            counts["renamed parameters refused"] += any(
                f.kind == "signature" for f in refusals(target, cls, member, function, changed)
            )
        needs = () if isinstance(member, staticmethod) else self_use(code).needs
        if needs and len(list(nested(code))) == 1 and not hasattr(cls, "__getattr__"):
            changed = code.replace(co_names=renamed(code.co_names, needs[0]))
            counts["renamed attributes"] += 1
            counts["renamed attributes refused"] += any(
                "_no_such_name" in f.message
                for f in refusals(target, cls, member, function, changed)
            )
    return {**counts, "refused": wrong}


def try_copies_on_source(found_methods, facts):
    """The same copies against the source's facts, which must agree with the live ones."""
    alarms, excerpts, other_bodies = [], 0, []
    for target, _cls, member, function in found_methods:
        found = facts.find(target)
        new = objects.routine_of(copy_of(member, function, function.__code__))
        original = classes.routine_of(facts.resolver, found)
        candidate = rules.Candidate(target, "vllm", new, original, facts.owner(target))
        findings = [
            *rules.check_signature(candidate),
            *rules.check_attributes(candidate, (), tuple, candidate.subject),
        ]
        alarms += [finding.message for finding in findings if finding.certain]
        if statement := excerpt(facts.resolver.module(target.module).text, target.path):
            excerpts += 1
            if fingerprint([statement]) != facts.body(target).fingerprint:
                other_bodies.append(str(target))
    return {
        "copies": len(found_methods),
        "refused": alarms,
        "excerpts": excerpts,
        "excerpts that differ": other_bodies,
    }


def has(owner, name):
    with contextlib.suppress(AttributeError):
        inspect.getattr_static(owner, name)
        return True
    if isinstance(owner, type) and dataclasses.is_dataclass(owner):
        return name in owner.__dataclass_fields__
    return hasattr(owner, name)


def sample_symbols(modules, found_classes, rng):
    """Symbols that exist, and real names paired with a module or class that lacks them."""
    owners = {
        "global": [(Target(m.__name__), m, list(vars(m))) for m in modules],
        "member": [
            (
                Target(module, (cls.__name__,)),
                cls,
                [name for base in cls.__mro__ if is_vllm(base.__module__) for name in vars(base)],
            )
            for module, cls in found_classes
        ],
    }
    for kind, entries in owners.items():
        pairs = [
            (place, owner, name)
            for place, owner, names in entries
            for name in sorted(set(names))
            if name.isidentifier()
            and not (name.startswith("__") and name != "__init__")
            # These are bookkeeping that abc, enum and typing leave on a class.
            and not (kind == "member" and is_bookkeeping(name))
        ]
        for place, _, name in rng.sample(pairs, SAMPLE[kind]):
            yield kind, Target(place.module, (*place.path, name)), True
        for _ in range(SAMPLE[f"absent {kind}"]):
            (place, owner, _), (_, _, name) = rng.choice(entries), rng.choice(pairs)
            symbol = Target(place.module, (*place.path, name))
            is_submodule = not place.path and find_submodule(owner, name)
            yield f"absent {kind}", symbol, is_submodule or has(owner, name)


def is_bookkeeping(name):
    is_sunder = name.startswith("_") and name.endswith("_") and not name.startswith("__")
    return is_sunder or name in ("_abc_impl", "_is_protocol", "_is_runtime_protocol")


def find_submodule(module, name):
    return hasattr(module, "__path__") and bool(
        importlib.util.find_spec(f"{module.__name__}.{name}")
    )


def compare_symbols(symbols, facts):
    counts, wrong, unknown = Counter(), [], Counter()
    for kind, symbol, truth in symbols:
        answer = facts.find(symbol).exists
        counts[kind] += 1
        if answer is None:
            unknown[kind] += 1
        elif answer != truth:
            wrong.append(f"{symbol} {'exists' if truth else 'does not exist'}")
    return {"asked": counts, "unknown": unknown, "wrong": wrong}


def main():
    with contextlib.redirect_stdout(sys.stderr):
        for name in ENTRANCES:
            importlib.import_module(name)
        loaded = sorted((name, m) for name, m in sys.modules.items() if is_vllm(name))
        modules = [m for name, m in loaded if getattr(m, "__name__", "") == name]
        found_classes = own_classes(modules)
        found_methods = list(methods(found_classes))
        rng = random.Random(0)
        symbols = list(sample_symbols(modules, found_classes, rng))
    site_packages = Path(sys.modules["vllm"].__file__).parents[1]
    [release] = find_releases([str(site_packages)], "vllm", print)
    with read(release) as facts:
        report = {
            "version": release.version,
            "symbols": compare_symbols(symbols, facts),
            "live": try_copies(found_methods),
            "source": try_copies_on_source(rng.sample(found_methods, 1000), facts),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
