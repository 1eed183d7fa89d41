"""Declarations: plain data that applies nothing and imports nothing of the host."""

from patchkit._declare.changes import (
    Add,
    AddEntries,
    AliasModule,
    Change,
    Edit,
    Replace,
    Tier,
    Wrap,
    WrapCall,
)
from patchkit._declare.patch import Context, Guard, Patch, Phase, Skip
from patchkit._declare.patch_set import PatchSet
from patchkit._declare.target import Target
from patchkit._declare.values import Ref
from patchkit._declare.versions import Host, in_range, release_of

__all__ = [
    "Add",
    "AddEntries",
    "AliasModule",
    "Change",
    "Context",
    "Edit",
    "Guard",
    "Host",
    "Patch",
    "PatchSet",
    "Phase",
    "Ref",
    "Replace",
    "Skip",
    "Target",
    "Tier",
    "Wrap",
    "WrapCall",
    "in_range",
    "release_of",
]
