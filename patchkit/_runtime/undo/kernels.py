"""Edits inside a Triton kernel, which is compiled from its source and never runs its code.

The edited source is decorated anew, and the host's kernel object takes on the state of the result.
So it keeps its identity, as a function does.
"""

from __future__ import annotations
import __future__

import ast
import hashlib
import linecache
from dataclasses import dataclass, field
from typing import Any

from patchkit._checks.bodies.definitions import compile_quietly
from patchkit._checks.bodies.rewriting import rewritten_tree
from patchkit._errors import Refusal
from patchkit._runtime.attributes.functions import kernel_behind
from patchkit._runtime.lock import LOCK
from patchkit._runtime.undo.bodies import EditedFunction, definition_of


@dataclass(eq=False)
class EditedKernel(EditedFunction):
    """A Triton kernel, its original state and its rewrites."""

    kernel: Any = None
    states: list[dict[str, Any]] = field(default_factory=list)
    """The kernel's own ``__dict__``, and the one that it has now."""

    @property
    def is_ours(self) -> bool:
        return vars(self.kernel) is self.states[-1]

    @property
    def holder(self) -> object:
        return self.kernel

    def _rebuild(self) -> None:
        state = vars(self._decorated()) if self.changes else self.states[0]
        self.kernel.__dict__ = self.states[-1] = state

    def _decorated(self) -> object:
        node = rewritten_tree(self.definition, [change.placed for change in self.changes])
        text = "\n" * (self.original.co_firstlineno - 1) + ast.unparse(node) + "\n"
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        filename = f"{self.original.co_filename} (edited, {digest})"
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        flags = self.original.co_flags & __future__.annotations.compiler_flag
        code, scope = compile_quietly(text, filename, flags), dict[str, object]()
        self._keep_bindings(code)
        exec(code, self.function.__globals__, scope)
        kernel = kernel_behind(scope[node.name], node.name)
        if type(kernel) is not type(self.kernel):
            raise Refusal(f"decorating {node.name} again gives another kind of kernel")
        return kernel


_EDITED: dict[int, EditedKernel] = {}


def edited_kernel(kernel: Any) -> EditedKernel:
    """The one record of a kernel. Raises ``Refusal`` unless its source is what is running."""
    with LOCK:
        known = _EDITED.get(id(kernel))
        if not (known and known.is_ours):
            function, code, state = kernel.fn, kernel.fn.__code__, vars(kernel)
            known = _EDITED[id(kernel)] = EditedKernel(
                function, code, definition_of(function, code), code, [], kernel, [state, state]
            )
        return known
