"""Keeps both import paths of ``AttentionBackendEnum`` working. It moved in vLLM 0.14."""

from patchkit import AliasModule, Patch
from vllm_fl.guards import active

_OLD = "vllm.attention.backends.registry"
_NEW = "vllm.v1.attention.backends.registry"

PATCHES = [
    Patch(
        id="attention.enum-new-path",
        target=_NEW,
        change=AliasModule(_OLD),
        versions=">=0.11.1,<0.14",
        guard=active,
        why="Code written for vLLM 0.14 or later imports AttentionBackendEnum from here.",
        remove_when="vLLM 0.13 is no longer supported.",
    ),
    Patch(
        id="attention.enum-old-path",
        target=_OLD,
        change=AliasModule(_NEW),
        versions=">=0.14",
        guard=active,
        why="Code written for vLLM 0.13 or earlier imports AttentionBackendEnum from here.",
        remove_when="Plugins and models no longer import the old path.",
    ),
]
