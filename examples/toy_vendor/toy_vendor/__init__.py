"""An imaginary chip. Every vLLM process loads this module, so it imports neither torch nor vLLM."""

import os
from collections.abc import Iterator

from vllm_fl.device import Facts, Finding, Vendor

SWITCH = "TOY_CHIPS"
"""How many chips there are. A real vendor would ask its driver."""


class ToyVendor(Vendor):
    patch_set = "toy"
    variables = (SWITCH,)

    def platform(self) -> str:
        return "toy_vendor.platform.ToyPlatform"

    def present(self) -> str | None:
        return None if self.lack() else "a Toy chip is present"

    def lack(self) -> str | None:
        return "this machine has no Toy chip" if os.getenv(SWITCH, "0") == "0" else None

    def versions(self) -> dict[str, str]:
        return {"Toy driver": "1.0"}

    def traps(self, facts: Facts) -> Iterator[Finding]:
        if not facts.variables.get(SWITCH, "0").isdigit():
            yield Finding("toy-count", f"{SWITCH} is no number", f"set {SWITCH}=1")
