"""``override``: a method must take the host's calls, give what they expect, and still be called."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from patchkit._checks.heirs import Override, override_problems
from patchkit._checks.hints import with_hint
from patchkit._static.inference.expressions import returned_expressions
from patchkit._static.inference.members import Members, decorators
from patchkit._static.inference.values import Instance, Method
from patchkit._static.parsing.syntax import Function, dotted, last_name
from patchkit._static.plugin.sites import Use
from patchkit._static.symbols.classes import node_routine
from patchkit._static.symbols.facts import body_of
from patchkit._static.symbols.lookups import Defined
from patchkit._static.uses.calls import binds, lengths, spell_lengths
from patchkit._static.uses.host_calls import calls_to
from patchkit._static.uses.scene import Scene
from patchkit._static.uses.sightings import Problem, Sighting, symbol_of

_Problems = Iterator[tuple[str, Problem]]


def look_at_override(scene: Scene, use: Use, with_body: bool) -> Sighting | None:
    method = use.node
    assert isinstance(method, Function) and use.frame
    cls, name = Defined(scene.module(use), use.frame.node), method.name
    lineage = scene.inference.lineage(cls)
    hosts = [members for members in lineage if scene.resolver.is_hosts(members.cls)]
    if not hosts or {"setter", "deleter", "overload"} & decorators(method):
        return None
    found = scene.inference.method(hosts, name)
    if found is None:
        return _not_in_host(scene, hosts, name)
    # What a method that only passes its arguments on stands for, as forward_oot does.
    owner, theirs = scene.inference.method(hosts, _passes_on_to(found[1])) or found
    target = symbol_of(owner.cls, theirs.name)
    ours, original = (
        Method(Defined(holder.module, node), holder, Instance(holder))
        for holder, node in ((cls, method), (owner.cls, theirs))
    )
    pair = Override(target.qualname, node_routine(method, None), node_routine(theirs, None))
    # One that only raises is not meant to be called.
    lines = method.body[bool(ast.get_docstring(method)) :]
    is_stub = bool(lines) and isinstance(lines[0], ast.Raise)
    problems = {} if is_stub else dict(_signature(scene, lineage, name, pair))
    if any("Protocol" in ast.unparse(base) for base in owner.node.bases):
        # It describes the classes that the host builds, and a plugin may list it for other ends.
        problems = {key: found._replace(is_certain=False) for key, found in problems.items()}
    problems.update(_result(scene, pair.name, ours, original))
    if name == "__init__" and not any(_calls_init(node) for node in ast.walk(method)):
        problems.update(_skipped_fields(scene, lineage, hosts))
    return Sighting(target, problems, body_of([original.function]).text if with_body else "")


def _passes_on_to(method: Function) -> str:
    call = getattr(method.body[-1], "value", None)
    is_open = method.args.vararg and method.args.kwarg and len(method.args.args) == 1
    is_call = isinstance(call, ast.Call) and dotted(call.func)[:-1] == ["self"]
    passes = is_open and is_call and call and ast.unparse(call).endswith("(*args, **kwargs)")
    return last_name(call) if passes and call else ""


def _signature(scene: Scene, lineage: Sequence[Members], name: str, pair: Override) -> _Problems:
    if not override_problems(pair, strict=True):
        return
    assert pair.new.signature and pair.original.signature
    cls, clauses = lineage[0], override_problems(pair)
    is_certain, is_telling, is_silent, remark = False, True, False, ""
    if name == "__init__":
        # A class that the plugin builds itself may take what it likes.
        is_own = scene.calls(cls.node.name) or scene.heirs(cls.cls)
        if is_own and not scene.hands_over(cls.node.name):
            return
        is_silent = True
    elif (calls := calls_to(scene, name, lineage)) is None:
        is_certain = pair.new.exact and pair.original.exact and _is_plain_misfit(pair)
    else:
        supplied = [int(routine.form != "staticmethod") for routine in (pair.original, pair.new)]
        theirs = [call for call in calls if binds(pair.original.signature, call, supplied[0])]
        failing = [call for call in theirs if not binds(pair.new.signature, call, supplied[1])]
        is_certain = bool(failing) and pair.new.exact
        clauses = override_problems(pair, strict=bool(failing))
        is_shifted = any("position" in key for key in clauses) and any(c.args for c in theirs)
        if not (failing or is_shifted or (calls and "async" in clauses)):
            is_telling, is_silent, remark = False, True, ", though no call of the host's fails yet"
    for key, clause in clauses.items():
        message = f"the override does not fit {pair.name} in {scene.label}{remark}: it {clause}"
        yield key, Problem(message, is_certain, is_telling, is_silent)


def _is_plain_misfit(pair: Override) -> bool:
    """Whether even the least call, with only the required arguments, fails in both spellings."""
    assert pair.original.signature and pair.new.signature
    supplied = int(pair.original.form != "staticmethod")
    parameters = list(pair.original.signature.parameters.values())[supplied:]
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        return False
    required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    value = ast.Constant(None)
    by_position = ast.Call(
        value,
        [value for p in required if p.kind != p.KEYWORD_ONLY],
        [ast.keyword(p.name, value) for p in required if p.kind == p.KEYWORD_ONLY],
    )
    by_name = ast.Call(value, [], [ast.keyword(p.name, value) for p in required])
    own = int(pair.new.form != "staticmethod")
    return not any(binds(pair.new.signature, call, own) for call in (by_position, by_name))


def _result(scene: Scene, name: str, ours: Method, original: Method) -> _Problems:
    own, theirs = ours.function.node, original.function.node
    assert isinstance(own, Function) and isinstance(theirs, Function)
    given, expected = lengths(scene, ours), lengths(scene, original)
    if given and expected and not given & expected and not own.name.startswith("_"):
        message = (
            f"{name} returns {spell_lengths(sorted(expected))} in {scene.label}, "
            f"and the override {spell_lengths(sorted(given))}"
        )
        yield "length", Problem(message, is_silent=True)
    elif theirs.returns and _returns_nothing(own):
        declared = ast.unparse(theirs.returns)
        if not re.search(r"\b(?:None|Any|Optional|NoReturn)\b", declared):
            message = f"{name} returns {declared} in {scene.label}, and the override nothing"
            yield "result", Problem(message, is_silent=True)


def _returns_nothing(method: Function) -> bool:
    if returned_expressions(method) or isinstance(method.body[-1], ast.Raise):
        return False
    return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(method))


def _calls_init(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "__init__"


def _skipped_fields(scene: Scene, lineage: Sequence[Members], hosts: list[Members]) -> _Problems:
    """A constructor that does not call the host's must set what the inherited methods read."""
    found = scene.inference.method(hosts, "__init__")
    assert found
    owner, init = found
    fields = {n.partition(".")[2] for n in owner.frame_of(init).bindings if n.startswith("self.")}
    inherited = [
        method
        for members in hosts
        for name in members.scope.names
        if (method := members.method(name)) and name != "__init__"
        if scene.inference.method(lineage, name) == (members, method)
    ]
    reads = {
        m: {last_name(n) for n in ast.walk(m) if dotted(n)[:-1] == ["self"]} for m in inherited
    }
    called = {name for names in reads.values() for name in names}
    running = [m for m in inherited if m.name[0] != "_" or m.name in called or scene.reads(m.name)]
    for name in sorted(fields):
        stores = (frame.node for members in lineage for frame, _ in members.stores(name))
        is_set = any(m.scope.names.get(name) for m in lineage) or any(n is not init for n in stores)
        reader = next((method for method in running if name in reads[method]), None)
        if reader and not (is_set or scene.stores(name)):
            message = (
                f"the override skips {owner.node.name}.__init__ in {scene.label}: "
                f"{reader.name} reads {name}, which only that sets"
            )
            yield f"field {name}", Problem(message, is_silent=True, needs_older=True)


def _not_in_host(scene: Scene, hosts: list[Members], name: str) -> Sighting | None:
    target = symbol_of(hosts[0].cls, name)
    if name == "__init__" and (generated := scene.constructor(hosts[0].cls)):
        return Sighting(symbol_of(generated[1], name))
    if name.startswith("__") or any(m.declares(name) or m.stores(name) for m in hosts):
        return None
    if scene.reads(name):
        return None  # the plugin calls it itself
    if not any(scene.had(symbol_of(members.cls), f"def {name}(") for members in hosts):
        return None
    lacks = f"{target.path[0]} has no {name} in {scene.label}"
    hint = scene.hint(symbol_of(hosts[0].cls), name)
    message = with_hint(f"{lacks}, so the override is never called", hint)
    problem = Problem(message, is_silent=True, needs_older=True)
    use = re.compile(rf"{name}(?:(?<=\.{name})(?<!self\.{name})(?<!\(\)\.{name})\b|[\"'])")
    texts = scene.texts_with(name)
    if any(members.mentions(name) for members in hosts) or any(use.search(t) for _, t in texts):
        problem = problem._replace(message=f"{lacks}, which may still call it", is_telling=False)
    return Sighting(target, {"gone": problem})
