"""A script: lets vLLM resolve its platform and load its plugins, and says what came of it."""

import importlib
import json
import sys

ENUM_PATHS = ("vllm.attention.backends.registry", "vllm.v1.attention.backends.registry")

if "vllm-first" in sys.argv:
    importlib.import_module("vllm")
vllm_fl = importlib.import_module("vllm_fl")
register, at_register = vllm_fl.register, []


def import_enums():
    try:
        old, new = (importlib.import_module(path).AttentionBackendEnum for path in ENUM_PATHS)
    except ModuleNotFoundError as error:
        return f"ModuleNotFoundError: {error}"
    return "the same" if old is new else "different"


def watched_register():
    platform = register()
    at_register.append(import_enums())
    return platform


vllm_fl.register = watched_register
platform = importlib.import_module("vllm.platforms").current_platform
if "vllm_fl.platforms.base" in sys.modules:
    platform.pre_register_and_update()
vllm_fl.apply_global_patches()
facts = {
    "platform": type(platform).__name__,
    "at_register": at_register[:1],
    "enums": import_enums(),
    "use_v1": getattr(importlib.import_module("vllm.envs"), "VLLM_USE_V1", None),
    "patched": "vllm_fl_patches" in sys.modules,
}
print("RESULT", json.dumps(facts))
