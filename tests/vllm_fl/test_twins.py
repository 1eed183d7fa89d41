"""Each torch twin writes what vLLM's own Triton kernel writes, and notices when that changes."""

import ast
import dataclasses
import inspect
import json
import os
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import vllm

from patchkit import Engine, PatchSet, RequiredPatchError
from support import models
from support.processes import python, result
from vllm_fl.triton_fallbacks import logprobs
from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.vllm

INTERPRETED = dict(
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_FL_PLATFORM="cpu",
)
SECOND_RUNNER = pytest.mark.releases(">=0.34")
TWINS = {p.id: p for p in PATCHES if p.id.startswith("runner.twin-")}
INSTALLED = Path(vllm.__file__).parent

# What a later release might do: file, old text, new text.
EDITS = [
    ("sample/min_p.py", "_min_p_kernel", "_apply_min_p_kernel"),
    ("sample/logit_bias.py", "CHECK_ALL_MASKED_ROWS", "CHECK_ROWS"),
    ("sample/trace_replay.py", "_trace_replay_kernel", "_replay_kernel"),
    ("sample/gumbel.py", "0x85EBCA6B", "0x85EBCA6D"),
    ("sample/logprob.py", "logits >= x", "logits > x"),
]

SERVE = """
import json, sys
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from support import engines

def answer(**option):
    params = SamplingParams(max_tokens=2, detokenize=False, ignore_eos=True, **option)
    try:
        return len(engines.generate(llm, [[3, 4]], params)[0].outputs[0].token_ids)
    except VLLMValidationError as error:
        return str(error)

def profile_sampler(worker):  # as an accelerator's worker does when it starts
    import torch
    runner = worker.model_runner
    runner._dummy_sampler_run(torch.zeros(2, runner.model_config.get_hidden_size()))

def with_trace_replay(worker):
    runner = worker.model_runner
    sizes = runner.max_num_reqs, runner.vocab_size
    try:
        type(runner.sampler)(
            runner.vllm_config, *sizes, runner.device, runner.req_states, enable_trace_replay=True
        )
    except ValueError as error:
        return str(error)

with engines.running_tiny(sys.argv[1], max_num_seqs=4, max_model_len=64) as llm:
    answers = dict(
        min_p=answer(min_p=0.1),
        min_tokens=answer(min_tokens=1),
        others=answer(logprobs=0, presence_penalty=0.5, logit_bias={}),
        option=llm.collective_rpc(with_trace_replay)[0],
    )
    llm.collective_rpc(profile_sampler)
print("RESULT", json.dumps(answers))
"""


@pytest.fixture(scope="module")
def later_release(tmp_path_factory):
    """The installed vLLM, as links to its files, but for the edited ones."""
    root = tmp_path_factory.mktemp("later")
    shutil.copytree(INSTALLED, root / "vllm", copy_function=os.symlink)
    for name, old, new in EDITS:
        path = root / "vllm/v1/worker/gpu" / name
        text = path.read_text()
        assert old in text
        path.unlink()
        path.write_text(text.replace(old, new))
    return root


@pytest.mark.releases(">=0.19,<0.34")
def test_the_first_runners_slot_mapping():
    assert result(python("-m", "support.oracle", "first", **INTERPRETED)) == {
        "compute_slot_mapping": 5
    }


@SECOND_RUNNER
def test_every_twin_of_the_second_runner():
    writes = result(python("-m", "support.oracle", "second", **INTERPRETED))
    assert {name for name, count in writes.items() if count} == set(TWINS)


@SECOND_RUNNER
def test_the_second_runners_twins_with_drafts():
    writes = result(python("-m", "support.draft_oracle", "second", **INTERPRETED))
    ours = {p.id for p in PATCHES if p.id.startswith("drafts.twin-") and p.versions == ">=0.34"}
    changed = ("penalties", "bad-words", "thinking-budget", "grammar-bitmask", "post-update")
    wanted = {"greedy", "sampled", *ours, *(f"runner.twin-{name}" for name in changed)}
    assert len(ours) == 8 and wanted <= {name for name, count in writes.items() if count}


@pytest.mark.releases("<0.34")
def test_the_first_runners_twins_for_drafts():
    writes = result(python("-m", "support.draft_oracle", "first", **INTERPRETED))
    assert all(writes.values()) and len(writes) == 5 + (vllm.__version_tuple__ >= (0, 18))


@SECOND_RUNNER
def test_check_names_the_twins_whose_kernels_changed(later_release):
    against = f"{later_release}@{vllm.__version__}"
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
@pytest.mark.engine
@pytest.mark.full
def test_an_engine_refuses_only_what_needs_a_failed_twin(later_release, tmp_path):
    process = python(
        "-c",
        SERVE,
        models.tiny("llama", tmp_path),
        PYTHONPATH=os.pathsep.join([str(later_release), os.environ["PYTHONPATH"]]),
        VLLM_FL_PLATFORM="cpu",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",
    )
    answers = result(process)
    assert "cannot serve min_p: it needs the patch runner.twin-min-p (failed: " in answers["min_p"]
    assert "has no vllm.v1.worker.gpu.sample.min_p:_min_p_kernel" in answers["min_p"]
    assert "needs check_all_masked_rows, which the kernel does not take" in answers["min_tokens"]
    assert "--enable-trace-replay: it needs the patch runner.twin-trace-replay" in answers["option"]
    assert answers["others"] == 2
    log = process.stdout + process.stderr
    assert "gumbel:_murmur3_fmix32 in vllm" in log and "logprob:_ranks_kernel in vllm" in log


@SECOND_RUNNER
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(None, "has no .*:_post_update_kernel"), (lambda idx_mapping_ptr: None, "needs num_comp")],
)
def test_a_twin_that_every_step_needs_stops_the_start(monkeypatch, kernel, reason):
    from vllm.v1.worker.gpu import input_batch

    monkeypatch.delattr(input_batch, "_post_update_kernel")
    if kernel:
        monkeypatch.setattr(input_batch, "_post_update_kernel", kernel, raising=False)
    patch = dataclasses.replace(TWINS["runner.twin-post-update"], guard=None)
    engine = Engine(PatchSet(name="one-twin", host="vllm", patches=[patch]))
    with pytest.raises(RequiredPatchError, match=reason):
        engine.apply("worker")
    engine.revert()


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


@SECOND_RUNNER
def test_each_optional_twin_has_a_real_field_or_an_option():
    from vllm_fl.triton_fallbacks.features import NEEDS

    assert set(NEEDS) <= set(vllm.SamplingParams.__struct_fields__)
    for_requests = {id for id, patch in TWINS.items() if patch.phase == "global"}
    assert set().union(*NEEDS.values()) == for_requests
    for_options = {id for id, patch in TWINS.items() if not patch.required} - for_requests
    options = ("num-nans", "trace-replay", "computed-tokens", "rope-positions")
    assert for_options == {f"runner.twin-{name}" for name in options}


def test_a_token_outside_the_vocabulary_has_no_probability():
    """vLLM 0.20 does not check ``logprob_token_ids``, and its kernel reads another request's."""
    logits = torch.tensor([[1.0, 3.0], [4.0, 1.0]]).log()
    found = logprobs.compute_token_logprobs(logits, torch.tensor([[1, 2, -1], [0, 2, -1]]))
    torch.testing.assert_close(found.exp(), torch.tensor([[0.75, 0, 0], [0.8, 0, 0]]))
