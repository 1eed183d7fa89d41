import pytest

from patchkit import Ref, Replace
from support.toy_host import patch
from support.toy_releases import Gate


@pytest.fixture(params=["live", "source"])
def refusal(request, toy, tmp_path, capsys):
    """Why a patch is refused, or "": once by the engine, and once by ``patchkit check``."""

    def ask(host, plugin, target, change=Replace, others=(), **fields):
        toy.write("toy.mod", host)
        toy.write("plug", plugin)
        patches = [patch("tried", f"toy.mod:{target}", change(Ref("plug:new")), **fields), *others]
        if request.param == "live":
            toy.load("toy.mod")
            outcome = toy.apply(*patches).report()["tried"]
            assert outcome.status in ("applied", "failed"), outcome.reason
            return outcome.reason if outcome.status == "failed" else ""
        gate = Gate(toy, tmp_path, capsys)
        gate.declare(*patches)
        result = gate.check(f"{toy.root}@1.0").json["results"][0]
        return "; ".join(finding["message"] for finding in result["findings"])

    return ask
