"""The kinds of change, one to a file. ``base`` says what a kind has to provide."""

from patchkit._declare.changes.add import Add
from patchkit._declare.changes.add_entries import AddEntries
from patchkit._declare.changes.alias_module import AliasModule
from patchkit._declare.changes.base import Change, Tier
from patchkit._declare.changes.edit import Edit
from patchkit._declare.changes.replace import Replace
from patchkit._declare.changes.wrap import Wrap
from patchkit._declare.changes.wrap_call import WrapCall

__all__ = [
    "Add",
    "AddEntries",
    "AliasModule",
    "Change",
    "Edit",
    "Replace",
    "Tier",
    "Wrap",
    "WrapCall",
]
