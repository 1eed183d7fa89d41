"""End-to-end tokens per second on a GPU: our choice, torch only, FlagGems only and stock vLLM.

    python benchmarks/throughput.py [--models dense moe] [--modes default graphs eager]

The models have random weights and the widths of Qwen3-1.7B and of Qwen3-30B-A3B, the second cut
to 12 layers. The engines of one comparison are alive together and take turns; the best round
counts. Stock vLLM joins where it has its kernels.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from _loopback import LOOPBACK

from vllm_fl import _machine

BATCHES, PROMPT, OUTPUT, ROUNDS = (1, 64), 128, 128, 3
COMMON = dict(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    head_dim=128,
    max_position_embeddings=4096,
    torch_dtype="bfloat16",
)
MODELS = {
    "dense": dict(
        architectures=["Qwen3ForCausalLM"],
        model_type="qwen3",
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "moe": dict(
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        num_hidden_layers=12,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}
MODES = {
    "default": {},
    "graphs": dict(compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")),
    "eager": dict(enforce_eager=True),
}
FUSED = "rms_norm,silu_and_mul,rotary_embedding,topk_softmax,fused_moe"
CONTESTANTS = {
    "ours": dict(VLLM_FL_PLATFORM="cuda"),
    "torch": dict(VLLM_FL_PLATFORM="cuda", VLLM_FL_PREFER="reference"),
    "FlagGems": dict(
        VLLM_FL_PLATFORM="cuda", VLLM_FL_PREFER="flagos", VLLM_FL_FLAGOS_WHITELIST=FUSED
    ),
}
if _machine.vllm_has_kernels():
    CONTESTANTS["stock"] = dict(VLLM_FL_PLATFORM="off")


def engine(pipe, model, mode, environment):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the table
    os.environ.update(LOOPBACK | environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import torch
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.1,
        **MODES[mode],
    )
    params = SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True, detokenize=False)
    tokens = torch.randint(10_000, (max(BATCHES), PROMPT), generator=torch.manual_seed(0)).tolist()
    pipe.send("ready")
    while batch := pipe.recv():
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": row} for row in tokens[:batch]], params, use_tqdm=False)
        pipe.send(batch * OUTPUT / (time.perf_counter() - start))


def compare(model, mode):
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, environment in CONTESTANTS.items():
            pipes[name], theirs = context.Pipe()
            processes.append(
                context.Process(target=engine, args=(theirs, model, mode, environment))
            )
            processes[-1].start()
            theirs.close()
            if name == "ours":  # it times its kernels as it starts, and needs the GPU to itself
                pipes[name].recv()
        for name in pipes.keys() - {"ours"}:
            pipes[name].recv()
        best = {batch: dict.fromkeys(pipes, 0.0) for batch in BATCHES}
        for _ in range(ROUNDS):
            for batch in BATCHES:
                for name, pipe in pipes.items():
                    pipe.send(batch)
                    best[batch][name] = max(best[batch][name], pipe.recv())
        return best
    finally:
        for process in processes:
            process.terminate()
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    args = parser.parse_args()
    print(
        f"| Model | Mode | Batch | {' | '.join(CONTESTANTS)} | ours / torch | ours / best other |"
    )
    print("|---" * (len(CONTESTANTS) + 5) + "|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(COMMON | MODELS[name]))
            for mode in args.modes:
                for batch, rates in compare(folder, mode).items():
                    cells = [name, mode, str(batch), *(f"{rate:,.0f}" for rate in rates.values())]
                    ours = rates.pop("ours")
                    cells += [f"{ours / rates['torch']:.2f}", f"{ours / max(rates.values()):.2f}"]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
