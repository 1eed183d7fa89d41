"""Additions to ``vllm.envs``."""

import os
from functools import partial

from patchkit import Add, AddEntries, Patch, Ref
from vllm_fl.guards import OWN_VARIABLES, active

PATCHES = [
    Patch(
        id="envs.use-v1",
        target="vllm.envs:VLLM_USE_V1",
        change=Add(True),
        versions=">=0.11.1",
        guard=active,
        why="Other people's code still reads the flag, which left with the V0 engine.",
        remove_when="Plugins and models no longer read it.",
    ),
    Patch(
        id="envs.compile-cache-key",
        target='vllm.envs:environment_variables["VLLM_FL_COMPILE_KEY"]',
        change=Add(Ref("vllm_fl._patching:compile_key")),
        guard=active,
        required=True,
        why="Keeps vLLM from reusing a graph that was compiled with other patches or operators.",
        remove_when="vLLM lets a platform add to its compile-cache key.",
    ),
    Patch(
        id="envs.variables",
        target="vllm.envs:environment_variables",
        change=AddEntries({name: partial(os.getenv, name) for name in OWN_VARIABLES}),
        guard=active,
        why="vLLM warns of variables that it does not know, and does not pass them to Ray.",
        remove_when="vLLM lets a plugin declare its variables.",
    ),
]
