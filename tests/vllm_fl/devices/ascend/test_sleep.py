"""Sleep mode on the published torch-npu wheel, whose own allocator gives the memory back."""

from types import SimpleNamespace

import pytest

from support import engines, logprob_checks, npu, npu_models, sleep_helpers
from support.sleep_helpers import answers, held, refusal

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

CACHE, WEIGHTS = 96, 24  # MiB; the weights are two matrices, too large to share a segment
LARGE = dict(vocab_size=WEIGHTS * 2**20 // (2 * 64 * 2))


def nap(old, new, options, crowded):
    seen = SimpleNamespace()
    options = options | dict(dtype="float16", kv_cache_memory_bytes=CACHE * 2**20)
    options = logprob_checks.OPTIONS | options
    with engines.running_tiny(old, **sleep_helpers.EXTENSION, **options) as llm:
        answers(llm, steps=1)
        seen.held, seen.fractal = [held(llm)], [llm.collective_rpc("fractal")[0]]
        llm.sleep(level=1)
        seen.held.append(held(llm))
        with pytest.raises(Exception, match="the weights are asleep"):
            llm.collective_rpc("write_in_place")
        if crowded:
            for tag, spare in [("weights", WEIGHTS * 3 // 4), ("kv_cache", CACHE // 2)]:
                llm.collective_rpc("crowd", args=(spare,))
                with pytest.raises(Exception, match="out of memory"):
                    llm.wake_up(tags=[tag])
                llm.collective_rpc("crowd", args=(None,))
        llm.wake_up()
        seen.old = answers(llm)
        seen.fractal.append(llm.collective_rpc("fractal")[0])

        llm.sleep(level=2)
        seen.held.append(held(llm))
        llm.wake_up()
        llm.collective_rpc("load_file", args=(new, "layers.1.mlp."))
        seen.refusal = refusal(llm)
        llm.collective_rpc("load_file", args=(new,))
        seen.new = answers(llm)

        llm.sleep(level=2)
        seen.held.append(held(llm))
        llm.wake_up(tags=["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(tags=["kv_cache"])
        seen.reloaded = answers(llm)
        seen.fractal.append(llm.collective_rpc("fractal")[0])
        seen.held.append(held(llm))
    return seen


def case(chip, shape, *in_ci, **options):
    name = "-".join([chip, shape, *options])
    return pytest.param(chip, shape, options, id=name, marks=pytest.mark.nightly(also_in_ci=in_ci))


@pytest.mark.parametrize(
    ("chip", "shape", "options"),
    [
        case("310P", "llama"),
        # With more requests, the sampler's counts would keep a segment for a weight to wake into.
        case("310P", "deepseek", max_num_seqs=2),
        # Eager, since torch_npu keeps 32 bytes for each event of a dropped graph.
        case("A2", "llama", tensor_parallel_size=2, enforce_eager=True),
        case("A2", "qwen3.5"),
    ],
)
def test_memory_goes_and_the_answers_come_back(tmp_path, chip, shape, options):
    # In half precision a rounding would send some token to another expert.
    sizes = dict(n_routed_experts=4, n_group=1, topk_group=1) if shape == "deepseek" else {}
    sizes |= dict(vocab_size=LARGE["vocab_size"] * options.get("tensor_parallel_size", 1))
    old, new = (npu_models.tiny(shape, tmp_path / str(n), seed=n, **sizes) for n in (0, 1))
    # With two workers vLLM would lose count of their replies. Other shapes leave gaps to wake into.
    crowded = shape == "llama" and not options
    seen = npu.run(nap, chip, old, new, options, crowded, VLLM_FL_TRIAL="0").value
    print(f"MiB held: {seen.held}")

    awake, *asleep, at_last = seen.held
    assert max(asleep) <= min(awake, at_last) - 0.95 * (CACHE + WEIGHTS)
    assert asleep[2] <= asleep[1]
    assert "no update has filled model.layers.1.mlp" in seen.refusal
    assert seen.fractal == seen.fractal[:1] * 3
    assert bool(seen.fractal[0]) == (chip == "310P")
    for found, model in [(seen.old, old), (seen.new, new), (seen.reloaded, old)]:
        logprob_checks.assert_follows_roughly(found, model, "float16")
