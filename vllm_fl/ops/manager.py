"""The dispatcher: chooses a back end for each use of an operator, once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from vllm_fl._errors import SetupError
from vllm_fl._log import info_once, warning_once
from vllm_fl.ops import aten_trial, backends
from vllm_fl.ops.kernel import Kernel, Mode, Spec, UnavailableError
from vllm_fl.ops.operators import OPERATORS, Operation
from vllm_fl.ops.policy import Policy
from vllm_fl.ops.store import TrialCache
from vllm_fl.ops.trial import Trial, TrialResult
from vllm_fl.settings import PER_OP, STRICT

if TYPE_CHECKING:
    from vllm_fl.device import Device

TrialResults = dict[str, TrialResult]


@dataclass(frozen=True)
class Choice:
    """The back end that was chosen for a ``Spec``, and why."""

    spec: Spec
    backend: str
    reason: str
    notes: dict[str, str]
    """For each back end: its time, or why it was not used."""

    operation: Operation
    passed: TrialResults

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.spec.op,
            "spec": str(self.spec),
            "backend": self.backend,
            "reason": self.reason,
            "backends": self.notes,
        }


class OpManager:
    """Chooses a kernel for each ``Spec``, by the user's policy and by trials.

    ``gather`` collects a value from every rank, so that all of them choose alike.
    """

    def __init__(
        self,
        device: Device,
        place: torch.device,
        mode: Mode | None = None,
        *,
        policy: Policy | None = None,
        gather: Callable[[TrialResults], list[TrialResults]] = lambda results: [results],
        remeasure: bool = False,
    ) -> None:
        self.mode = mode or Mode()
        self.policy = policy or Policy.read()
        self._device = device
        self._place = place
        self._gather = gather
        setting = f"{device.name(place.index or 0)} {self.policy.overrides_torch}"
        setting += f" {torch.get_num_threads()}" if place.type == "cpu" else ""
        self._store = TrialCache(setting, refresh=remeasure)
        self._choices: dict[Spec, Choice] = {}
        self.complaints: list[str] = []

    def resolve(self, spec: Spec) -> Operation:
        """Return the chosen kernel for a ``Spec``, choosing it on first use."""
        if spec not in self._choices:
            self._choices[spec] = self._choose(spec)
        return self._choices[spec].operation

    def backend(self, spec: Spec) -> str:
        """Return the name of the back end that was chosen for a ``Spec``."""
        self.resolve(spec)
        return self._choices[spec].backend

    def kernel(self, spec: Spec) -> Kernel:
        """Return the description of the kernel that was chosen for a ``Spec``."""
        return backends.kernels(backends.module_of(self.backend(spec), self._device))[spec.op]

    def withdraw(self, spec: Spec, reason: str) -> Operation:
        """Replace the chosen kernel with the reference.

        It is for a problem that shows only after the choice, and on every rank alike.
        """
        old = self._choices[spec]
        self.complain(f"{old.backend} is dropped for {spec}: {reason}")
        operation = Operation(spec.op, backends.module_of("reference", self._device))
        notes = old.notes | {old.backend: reason, "reference": "usable"}
        self._choices[spec] = Choice(spec, "reference", "the last resort", notes, operation, {})
        return operation

    def problems(self, specs: Iterable[Spec], module: str) -> dict[Spec, str]:
        """Run checks that choose no kernel, and return the failures of any rank by ``Spec``."""
        by_text = {str(spec): spec for spec in specs}
        place = str(self._place)
        ours = {text: self._try(Trial(spec, module, place, None)) for text, spec in by_text.items()}
        return {
            by_text[text]: result.problem
            for results in self._gather(ours)
            for text, result in results.items()
            if result.problem
        }

    def try_overrides(self, names: Iterable[str], dtype: torch.dtype) -> dict[str, str]:
        """Test FlagGems' functions against torch's own, and return the failures by name."""
        specs = [Spec.of(aten_trial.OP, dtype, name=name) for name in names]
        found = self.problems(specs, backends.module_of("flagos", self._device))
        return {spec["name"]: problem for spec, problem in found.items()}

    @property
    def choices(self) -> list[Choice]:
        return list(self._choices.values())

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self._device.name(self._place.index or 0),
            "mode": str(self.mode),
            "operators": [choice.as_json() for choice in self.choices],
        }

    def digest(self) -> str:
        """Return a hash of the choices, for vLLM's compile cache key."""
        lines = sorted(f"{choice.spec} {choice.backend}" for choice in self.choices)
        return hashlib.sha256(f"{lines} {self.policy.overrides_torch}".encode()).hexdigest()[:16]

    def _choose(self, spec: Spec) -> Choice:
        pinned = self.policy.order(spec.op)
        order = pinned[0] if pinned else backends.NAMES
        notes = {
            name: f"not in {pinned[1]}" for name in backends.NAMES if pinned and name not in order
        }
        untimed = OPERATORS[spec.op].for_layer or self._vendor_is_untimed(spec)
        timed = pinned is None and self.policy.trial and not untimed
        passed: TrialResults = {}
        for backend in order:
            if passed and not timed:
                notes[backend] = "not needed"
                continue
            if passed and self._syncs(spec, backend):
                notes[backend] = "waits for the device"
                continue
            alone = backend == "reference" and not passed
            result = self._result_of_all_ranks(spec, backend, timed and not alone)
            if result.problem is None:
                passed[backend] = result
            notes[backend] = result.problem or _describe(result)

        if not passed:
            causes = "; ".join(f"{name}: {notes[name]}" for name in order) or "none is for here"
            self.complain(f"no back end in {self.policy.origin(PER_OP)} can run {spec} ({causes})")
            backend, reason = "reference", "the last resort"
        elif len(passed) > 1:
            backend = min(passed, key=lambda name: _cost(passed[name]))
            reason = f"the fastest in {self.mode} mode"
            if not passed[backend].stall and any(result.stall for result in passed.values()):
                reason += " that does not stall"
        else:
            (backend,) = passed
            reason = f"the first usable one in {pinned[1]}" if pinned else "the only usable one"
            if not (pinned or self.policy.trial):
                reason = "the first that takes it; VLLM_FL_TRIAL is off"
            elif untimed and not pinned and backend != "reference":
                reason = "the first that passes its trial"
        module = backends.module_of(backend, self._device)
        return Choice(spec, backend, reason, notes, Operation(spec.op, module), passed)

    def _syncs(self, spec: Spec, backend: str) -> bool:
        if self._place.type == "cpu" or self._refusal(spec, backend):
            return False
        return backends.kernels(backends.module_of(backend, self._device))[spec.op].syncs

    def _vendor_is_untimed(self, spec: Spec) -> bool:
        if self._refusal(spec, "vendor"):
            return False
        return backends.kernels(backends.module_of("vendor", self._device))[spec.op].untimed

    def _result_of_all_ranks(self, spec: Spec, backend: str, timed: bool) -> TrialResult:
        """Return a kernel's trial result over all ranks: any failure, or else the slowest time."""
        refusal = self._refusal(spec, backend)
        ours = {"refusal": TrialResult(refusal)}
        if refusal is None and self.policy.trial and (timed or backend != "reference"):
            module = backends.module_of(backend, self._device)
            ours["trial"] = self._try(
                Trial(spec, module, str(self._place), self.mode if timed else None)
            )
        everyones = self._gather(ours)
        for results in everyones:
            if results["refusal"].problem:
                return results["refusal"]
        trials = [results.get("trial", TrialResult()) for results in everyones]
        for result in trials:
            if result.problem:
                self.complain(f"{backend} is dropped for {spec}: it {result.problem}")
                return result
        return max(trials, key=_cost)

    def _refusal(self, spec: Spec, backend: str) -> str | None:
        if backend == "vendor" and self.policy.vendor_refusal:
            return self.policy.vendor_refusal
        if backend == "flagos":
            if refusal := self.policy.flagos_refusal(spec.op):
                return refusal
            if not self._device.runs_triton():
                refusal = f"its Triton kernels do not run on {self._device.type}"
                if self.policy.overrides_torch:
                    info_once(f"FlagGems was asked for, but {refusal}; running on without it")
                return refusal
        try:
            kernel = backends.kernels(backends.module_of(backend, self._device)).get(spec.op)
        except UnavailableError as error:
            if backend == "flagos":
                info_once(f"{error}; running on without it")
            return str(error)
        if kernel and kernel.eager_only and self.mode.compiled:
            return "gains nothing under torch.compile"
        return "has no such kernel" if kernel is None else kernel.refusal(spec)

    def _try(self, trial: Trial) -> TrialResult:
        result = self._store.get(trial)
        if result is None:
            result = self._device.run_trial(trial)
            self._store.put(trial, result)
        return result

    def complain(self, message: str) -> None:
        """Log a warning, or raise ``SetupError`` under ``VLLM_FL_STRICT``."""
        if self.policy.strict:
            raise SetupError(f"{message}, and {self.policy.origin(STRICT)} is on.")
        self.complaints.append(message)
        warning_once(message)


def _cost(result: TrialResult) -> tuple[bool, float]:
    """The sort key for kernels.

    One that recompiles for each token count loses to any that does not.
    """
    return bool(result.stall), result.microseconds or 0


def _describe(result: TrialResult) -> str:
    if result.microseconds is None:
        return "usable"
    stall = (
        f", but stalls {result.stall / 1000:.0f} ms at each new token count" if result.stall else ""
    )
    return f"{result.microseconds:.1f} us{stall}"


_current: OpManager | None = None


def set_current(manager: OpManager | None) -> None:
    """Make this the manager that the layers of this process ask."""
    global _current
    _current = manager


def current() -> OpManager:
    """Return the worker's ``OpManager``, or a default one outside a worker."""
    global _current
    if _current is None:
        from vllm.platforms import current_platform

        device = current_platform.fl_device
        _current = OpManager(device, torch.device(device.type))
    return _current


def resolve(op: str, dtype: torch.dtype, **shape: Any) -> Operation:
    """Return the chosen kernel for an operator, a dtype and a shape."""
    return current().resolve(Spec.of(op, dtype, **shape))
