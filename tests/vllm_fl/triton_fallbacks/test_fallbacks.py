"""A fallback fits only the kernel that it was written for.

Its probe compares what the two write.
"""

import ast
import dataclasses
import inspect
import json
import pkgutil

import pytest
import torch
import vllm

from patchkit import Engine, PatchSet
from support import later_release
from support.processes import python
from vllm_fl._errors import SetupError
from vllm_fl.triton_fallbacks import sampler
from vllm_fl.triton_fallbacks.launch import TritonFallback, kernel_arguments
from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.vllm

SECOND_RUNNER = pytest.mark.releases(">=0.34")
TWINS = {p.id: p for p in PATCHES if p.id.startswith("runner.twin-")}

# What a later release might do: file, old text, new text.
EDITS = [
    ("sample/min_p.py", "_min_p_kernel", "_apply_min_p_kernel"),
    ("sample/logit_bias.py", "CHECK_ALL_MASKED_ROWS", "CHECK_ROWS"),
    ("sample/trace_replay.py", "_trace_replay_kernel", "_replay_kernel"),
    ("sample/gumbel.py", "0x85EBCA6B", "0x85EBCA6D"),
    ("sample/logprob.py", "logits >= x", "logits > x"),
]


@SECOND_RUNNER
def test_check_names_the_fallbacks_whose_kernels_changed(tmp_path):
    later_release.changed(tmp_path, [(f"v1/worker/gpu/{name}", *edit) for name, *edit in EDITS])
    against = f"{tmp_path}@{vllm.__version__}"
    checked = python("-m", "patchkit", "check", "--json", "--against", against)
    verdicts = {row["id"]: row["verdict"] for row in json.loads(checked.stdout)["results"]}
    assert checked.returncode == 1
    assert {id: verdicts[id] for id in TWINS if verdicts[id] != "ok"} == {
        "runner.twin-min-p": "broken",
        "runner.twin-trace-replay": "broken",
        "runner.twin-logit-bias": "drifted",  # its signature
        "runner.twin-gumbel-sample": "drifted",  # a helper of a helper
        "runner.twin-ranks": "drifted",
    }


@SECOND_RUNNER
def test_a_fallback_that_does_not_fit_fails_and_leaves_the_kernel(monkeypatch):
    from vllm.v1.worker.gpu import input_batch

    def kernel(idx_mapping_ptr):
        pass

    monkeypatch.setattr(input_batch, "_post_update_kernel", kernel)
    patch = dataclasses.replace(TWINS["runner.twin-post-update"], guard=None)
    engine = Engine(PatchSet(name="one-twin", host="vllm", patches=[patch]))
    assert "needs num_computed_tokens" in engine.apply("worker")[patch.id].reason
    assert input_batch._post_update_kernel is kernel
    engine.revert()


@pytest.mark.parametrize(
    ("kernel", "misfit"),
    [
        (lambda x_ptr, x_stride: None, None),
        (lambda x_ptr, x_stride, IS_ON: None, None),
        (
            lambda x_ptr, x_stride, IS_NEW=False: None,
            "takes IS_NEW, which the fallback does not know",
        ),
        (lambda y_ptr, x_stride: None, "needs x, which the kernel does not take"),
    ],
)
def test_a_fallback_ignores_an_argument_only_by_name(kernel, misfit):
    @kernel_arguments(ignored="x_stride", optional="is_on")
    def function(x, is_on=False):
        x.append(is_on)

    if misfit:
        with pytest.raises(SetupError, match=misfit):
            TritonFallback(kernel, function)
    else:
        arguments = ([], 1, True)[: kernel.__code__.co_argcount]
        TritonFallback(kernel, function)[1,](*arguments)
        assert arguments[0] == [len(arguments) == 3]


@SECOND_RUNNER
def test_uses_holds_every_launcher_and_helper():
    for_refused_features = {"draft_logits_row", "spec_step_seed", "murmur3_uniform64"}
    for patch in TWINS.values():
        module, kernel = patch.target.split(":")
        source = ast.parse(inspect.getsource(pkgutil.resolve_name(module)))
        reads = dict(names_read(source))
        imported = {a.name for n in source.body if isinstance(n, ast.ImportFrom) for a in n.names}
        found, queue = {name for name in reads if kernel in reads[name]}, [kernel]
        for name in queue:
            helpers = reads.get(name, set()) & {*reads, *imported} - {"tl", "triton", "libdevice"}
            queue += helpers - for_refused_features - set(queue)
        assert {use.split(":")[1] for use in patch.uses} == found | set(queue[1:]), patch.id


def names_read(scope, prefix=""):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from names_read(node, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            names = [n for n in ast.walk(node) if isinstance(n, ast.Name)]
            own = {n.id for n in names if isinstance(n.ctx, ast.Store)}
            yield prefix + node.name, {n.id for n in names} - own


def test_a_token_outside_the_vocabulary_has_no_probability():
    """vLLM 0.20 does not check ``logprob_token_ids``, and its kernel reads another request's."""
    logits = torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    found = sampler.compute_token_logprobs(logits, torch.tensor([[1, 2, -1], [0, 2, -1]]))
    torch.testing.assert_close(found.exp(), torch.tensor([[0.75, 0, 0], [0.8, 0, 0]]))
