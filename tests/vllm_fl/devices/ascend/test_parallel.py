"""Pipeline, data and expert parallelism on the published torch-npu wheel."""

import asyncio
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from vllm import AsyncEngineArgs, EngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from support import engines, logprob_checks, models, npu, npu_models, trainers

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

OPTIONS = logprob_checks.OPTIONS | dict(num_gpu_blocks_override=20, enable_expert_parallel=True)
OPTIONS |= dict(worker_extension_cls="support.ranks.Ranks")


def devices(folder):
    reports = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return [report["device"] for report in sorted(reports, key=lambda report: report["place"])]


def in_stages(old, new, folder, dtype):
    """The answers come from weights that a trainer has sent."""
    sizes = dict(pipeline_parallel_size=2, tensor_parallel_size=2)
    transfer = dict(weight_transfer_config={"backend": "nccl"})
    with engines.running_tiny(old, dtype=dtype, **OPTIONS | sizes | transfer) as llm:
        live = trainers.Live(old, "nccl", 4, llm)

        def train(engine):
            weights = load_file(Path(new, "model.safetensors"))
            live.sender(engine).send({name: tensor.npu() for name, tensor in weights.items()})

        assert trainers.run(train, llm).error is None
        llm.collective_rpc("report", args=(folder,))
        return logprob_checks.run(llm, steps=4)


def in_engines(old, new, folder, dtype):
    async def ask(llm, number, prompt):
        request = dict(prompt_token_ids=prompt), logprob_checks.params(4), str(number)
        return [out async for out in llm.generate(*request, data_parallel_rank=number % 2)][-1]

    async def main():
        settings = dict(dtype=dtype, skip_tokenizer_init=True, data_parallel_size=2)
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=new, **OPTIONS | settings))
        try:
            await llm.collective_rpc("report", args=(folder,))
            first, *others = enumerate(models.random_prompts(40, 1, 2, 15, 70, 130, 300))
            alone = await ask(llm, *first)
            return [alone, *await asyncio.gather(*(ask(llm, *each) for each in others))]
        finally:
            llm.shutdown()

    engines.preload(new)
    return logprob_checks.answers(asyncio.run(main()))


@pytest.mark.parametrize(
    ("chip", "serve", "dtype", "ranks", "kernels"),
    [
        ("A2", in_stages, "float32", 4, {"HcclSend", "HcclRecv", "HcclBroadcast"}),
        ("A2", in_stages, "bfloat16", 4, {"HcclSend", "HcclRecv", "HcclBroadcast"}),
        ("A2", in_engines, "float32", 2, {"HcclReduceScatter"}),
        ("310P", in_engines, "float16", 2, {"HcclReduceScatter"}),
    ],
    ids=["A2-stages-float32", "A2-stages-bfloat16", "A2-engines-float32", "310P-engines-float16"],
)
@pytest.mark.nightly
def test_log_probabilities_follow_transformers(tmp_path, chip, serve, dtype, ranks, kernels):
    # In half precision each token takes every expert, so that no rounding changes its choice.
    experts = dict(num_experts=5, num_experts_per_tok=2 if dtype == "float32" else 5)
    old, new = (npu_models.tiny("qwen3-moe", tmp_path / str(n), seed=n, **experts) for n in (0, 1))
    (reports := tmp_path / "reports").mkdir()
    outcome = npu.run(serve, chip, old, new, str(reports), dtype, VLLM_FL_TRIAL="0")
    if dtype == "float32":
        logprob_checks.assert_follows(outcome.value, models.Reference(new).logits)
    else:
        logprob_checks.assert_follows_roughly(outcome.value, new, dtype)
    assert devices(reports) == [f"npu:{n}" for n in range(ranks)]
    assert {use.kernel for use in outcome.uses} >= kernels
    assert "npu::npu_grouped_matmul" in {use.operator for use in outcome.uses}


def configure_stages(model):
    engines.preload(model)
    with pytest.raises(ValueError, match="vllm-fl cannot run") as refusal:
        EngineArgs(model, skip_tokenizer_init=True, pipeline_parallel_size=2).create_engine_config()
    return str(refusal.value)


def test_the_310p_refuses_a_pipeline(tmp_path):
    message = npu.run(configure_stages, "310P", npu_models.tiny("llama", tmp_path)).value
    assert "310P yet: pipeline parallelism" in message
    assert "Leave out --pipeline-parallel-size" in message
