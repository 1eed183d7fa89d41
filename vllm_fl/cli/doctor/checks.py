"""The checks of ``vllm-fl doctor``: common installation problems, each with its remedy."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.metadata import requires

from packaging.requirements import Requirement

from vllm_fl import _predecessor, _vendors, settings
from vllm_fl._machine import parse_version
from vllm_fl.cli import builds
from vllm_fl.device import Facts, Finding
from vllm_fl.support import releases


def find(facts: Facts) -> list[Finding]:
    """Run every check on the facts, and return the problems found."""
    checks = (_missing, _devices, _versions, _platforms, _patches, _switching, _builds)
    findings = [finding for check in checks for finding in check(facts)]
    explained = any(finding.kind != "broken-device" for finding in findings)
    if facts.stage is not None and not explained:
        problem = f"could not {facts.stage}: {facts.error}"
        findings.append(Finding("start-up", problem, "correct that, or report it with this output"))
    return findings


def _missing(facts: Facts) -> Iterator[Finding]:
    if absent := [name for name in ("vllm", "torch") if not facts.versions[name]]:
        yield Finding(
            "not-installed",
            f"this environment lacks {' and '.join(absent)}",
            "pip install 'vllm-fl[vllm]', or on Ascend follow docs/ascend.md",
        )


def _devices(facts: Facts) -> Iterator[Finding]:
    faults = {name: t for name, t in facts.devices.items() if t not in ("present", "absent")}
    for name, vendor in _vendors.working().items():
        if found := _vendors.ask(vendor, lambda v: list(v.traps(facts))):
            faults.pop(name, None)  # its own findings say more
            yield from found
    for fault in (faults | _vendors.broken()).values():
        yield Finding("broken-device", fault, "repair, upgrade or uninstall that software")


def _versions(facts: Facts) -> Iterator[Finding]:
    vllm, torch = (parse_version(facts.versions[name]) for name in ("vllm", "torch"))
    stated = parse_version(facts.variables.get(settings.VERSION)) or vllm
    if stated and not releases.OLDEST <= stated.release[:2] <= releases.NEWEST:
        yield Finding(
            "version-mismatch",
            f"vllm-fl supports vLLM {releases.SUPPORTED}, and this is vLLM {stated}",
            "install one of those; for a fork or a build without tags, set VLLM_VERSION",
        )
    for needed in map(Requirement, (requires("vllm") or []) if vllm and torch else []):
        applies = needed.name == "torch" and (not needed.marker or needed.marker.evaluate())
        if applies and not needed.specifier.contains(str(torch), prereleases=True):
            yield Finding(
                "version-mismatch",
                f"vLLM {vllm} needs torch{needed.specifier}, and this is torch {torch}",
                "install that torch, or the vLLM release that is made for yours",
            )


def _platforms(facts: Facts) -> Iterator[Finding]:
    listed = facts.variables.get("VLLM_PLUGINS")
    loaded = [n for n in facts.other_platform_plugins if listed is None or n in listed.split(",")]
    ours_is_wanted = listed is None or "fl" in listed.split(",")
    if loaded and ours_is_wanted and not (facts.ours or facts.refused):
        yield Finding(
            "two-platforms",
            f"another platform plugin is installed ({', '.join(loaded)}), and vLLM runs only one",
            "set VLLM_PLUGINS=fl, or uninstall the other",
        )
    if facts.refused:
        yield Finding("refused", facts.reason, "correct or unset VLLM_FL_PLATFORM")


def _patches(facts: Facts) -> Iterator[Finding]:
    for problem in facts.missing_patches:
        remedy = "unset PATCHKIT_DISABLE and PATCHKIT_ONLY; `patchkit verify` tests a failed patch"
        yield Finding("missing-patch", problem, remedy)


def _switching(facts: Facts) -> Iterator[Finding]:
    if collision := _predecessor.collision():
        yield collision


def _builds(facts: Facts) -> Iterator[Finding]:
    if problem := builds.mismatch():
        yield Finding("two-builds", problem, builds.REMEDY)
