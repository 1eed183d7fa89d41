"""The rules: signature, attributes read from ``self``, and ``uses``."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from patchkit._checks.bytecode import self_use, stores
from patchkit._checks.facts import ClassFacts, Form, HostFacts, Routine
from patchkit._checks.findings import Finding, Kind, nearest
from patchkit._checks.signatures import Misfit, Mismatch, Mismatches, Parameters, mismatches
from patchkit._declare import Target


class Candidate(NamedTuple):
    """A callable about to be put in a slot."""

    target: Target
    host: str
    """How messages name the release, as in ``"requests 2.32.0"``."""

    new: Routine
    original: Routine | None
    owner: ClassFacts | None
    """``None`` unless the slot is an attribute of a class."""

    is_hook: bool = False

    @property
    def subject(self) -> str:
        return "the hook" if self.is_hook else "the replacement"

    @property
    def supplied(self) -> tuple[int, int]:
        """How many arguments Python passes by itself, to the original and to a replacement."""
        in_class = self.owner is not None
        return _bound(self.original.form if self.original else self.form, in_class), _bound(
            self.form, in_class
        )

    @property
    def form(self) -> Form:
        """How the new callable binds. A plain function takes on the form of what it replaces."""
        inherits = self.is_hook or self.new.form == "function"
        if inherits and self.original and self.original.form != "class":
            return self.original.form
        return self.new.form


def check_signature(candidate: Candidate) -> Iterator[Finding]:
    """The new callable must take every call that the original takes."""
    original, new = candidate.original, candidate.new
    if original is None or (original.form == "property") != (candidate.form == "property"):
        return
    found = [*_async_mismatches(candidate, original), *_parameter_mismatches(candidate, original)]
    if found:
        certain = original.exact and new.exact
        unless = "" if certain else ", unless a decorator or a base class changes either"
        yield Finding(
            Kind.SIGNATURE,
            "{wanted} does not fit {subject} in {host}" + unless + ": it {found}",
            candidate.target.qualname,
            candidate.subject,
            Mismatches(found),
            candidate.host,
            certain=certain,
        )


def _async_mismatches(candidate: Candidate, original: Routine) -> Iterator[Mismatch]:
    if candidate.new.is_async and not original.is_async:
        yield Mismatch(Misfit.ASYNC)
    # A plain hook may hand on the original's coroutine.
    elif original.is_async and not candidate.new.is_async and not candidate.is_hook:
        yield Mismatch(Misfit.NOT_ASYNC)


def _parameter_mismatches(candidate: Candidate, original: Routine) -> Sequence[Mismatch]:
    if original.signature is None or candidate.new.signature is None:
        return []
    in_class = candidate.owner is not None
    wanted = Parameters(original.signature, _bound(original.form, in_class))
    supplied = _bound(candidate.form, in_class)
    if candidate.is_hook:
        # A hook is handed the original, and then the instance unless the original is a class.
        instance = 0 if original.form == "class" else supplied
        supplied = 1 + instance + (candidate.new.form == "class")
    offered = Parameters(candidate.new.signature, supplied)
    if not offered.can_bind:
        first = ["the original", "the instance"] if candidate.is_hook else ["the instance"]
        return [Mismatch(Misfit.LACKS_SUPPLIED, " and ".join(first[:supplied]))]
    return [] if wanted.only_forwards else mismatches(wanted, offered)


def _bound(form: Form, in_class: bool) -> int:
    """How many leading arguments Python supplies by itself."""
    return int(form == "class" or (in_class and form != "staticmethod"))


def check_attributes(
    candidate: Candidate,
    added: Collection[str],
    neighbours: Callable[[], Iterable[CodeType]],
    subject: str,
    besides: Collection[str] = (),
) -> Iterator[Finding]:
    """Whatever a method reads from ``self`` must be there.

    ``added`` holds the targets that other patches add. ``neighbours`` gives the code of the
    method's own module, where a hook on ``__init__`` may set what the method reads.
    """
    owner, code = candidate.owner, candidate.new.code
    if owner is None or code is None or candidate.form in ("staticmethod", "class"):
        return
    position = int(candidate.is_hook)
    # Match by name alone: the patch that adds it may reach the class or a base by another path.
    members = {t.name for t in map(Target.parse, added) if len(t.path) > 1 and not t.is_entry}
    use = self_use(code, position)
    for name in use.needs:
        if name == candidate.target.name or name in members or name in besides:
            continue
        provided = owner.provides(name)
        if provided is None and name in use.calls and name.startswith("_"):
            provided = False if owner.lacks_private_method(name) else None
        if provided or any(stores(neighbour, name) for neighbour in neighbours()):
            continue
        reader = f"{subject} reads {code.co_varnames[position]}"
        finding = Finding(Kind.MISSING_ATTRIBUTE, "", name, reader, owner.name, candidate.host)
        if provided is None:
            wording = "{wanted}.{subject}, which the source of {found} does not show in {host}"
            yield finding._replace(wording=wording, certain=False)
        else:
            wording = "{wanted}.{subject}, which {found} lacks in {host}"
            yield finding._replace(wording=wording, hint=nearest(name, owner.attributes()))


def check_uses(
    uses: Iterable[Sequence[Target]],
    facts: HostFacts,
    added: Collection[str],
    host: str,
    verb: str = "uses",
) -> Iterator[Finding]:
    """Each symbol that a patch leans on must be in one of the places where it has lived."""
    for places in uses:
        if any(is_added(place, added) for place in places):
            continue
        unknown = False
        for place in places:
            found = facts.exists(place)
            if found:
                break
            unknown |= found is None
        else:
            finding = Finding(
                Kind.MISSING_TARGET, "", " or ".join(map(str, places)), verb, host=host
            )
            if unknown:
                wording = "the patch {wanted} {subject}, which the source of {host} does not show"
                yield finding._replace(wording=wording, certain=False)
            else:
                wording = "the patch {wanted} {subject}, which {host} lacks"
                yield finding._replace(wording=wording, hint=facts.hint(places[0]))


def is_added(symbol: Target, added: Collection[str]) -> bool:
    """Whether the symbol, or something that it lies inside, is put there by a patch."""
    outer = (Target(symbol.module, symbol.path[:depth]) for depth in range(len(symbol.path) + 1))
    return str(symbol) in added or any(str(place) in added for place in outer)
