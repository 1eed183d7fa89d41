"""End-to-end tokens per second on a GPU: our choice, torch only, FlagGems only and stock vLLM.

    python benchmarks/throughput.py [--models dense moe] [--modes default graphs eager]

The models have random weights and the widths of Qwen3-1.7B and of Qwen3-30B-A3B, the second cut
to 12 layers. The engines of one comparison are alive together and take turns; the best round
counts. Stock vLLM joins where it has its kernels. Starting several modes at once saves minutes, and
can only harm our figure: our engines then choose their kernels on a busy GPU.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import _rows

from vllm_fl import _machine
from vllm_fl.settings import LOOPBACK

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
    "tiny": dict(  # only to try this script out
        architectures=["Qwen3ForCausalLM"],
        model_type="qwen3",
        vocab_size=10240,
        hidden_size=64,
        intermediate_size=128,
        head_dim=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    ),
}
MODES = {
    "default": {},
    "graphs": dict(compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY")),
    "eager": dict(enforce_eager=True),
}
FUSED = "rms_norm,silu_and_mul,rotary_embedding,topk_softmax,fused_moe"
CONTESTANTS = {
    "ours": {},
    "torch": dict(VLLM_FL_PREFER="reference"),
    "FlagGems": dict(VLLM_FL_PREFER="flagos", VLLM_FL_FLAGOS_WHITELIST=FUSED),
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


def compare(model, modes, args):
    """Yields each mode, batch size and the contestants' best rates."""
    context, processes = multiprocessing.get_context("spawn"), []
    pipes, starting = {mode: {} for mode in modes}, []
    try:
        for mode, name in itertools.product(modes, args.contestants):
            environment = dict(VLLM_FL_PLATFORM=args.platform) | CONTESTANTS[name]
            pipes[mode][name], theirs = context.Pipe()
            processes.append(
                context.Process(target=engine, args=(theirs, model, mode, environment))
            )
            processes[-1].start()
            theirs.close()
            starting.append(pipes[mode][name])
            if name == "ours" and len(modes) == 1:  # it times its kernels as it starts
                await_start(starting.pop())
        for pipe in starting:
            await_start(pipe)
        for mode in modes:
            try:
                yield from ((mode, *result) for result in take_turns(pipes[mode], args.rounds))
            except (EOFError, ConnectionError):
                yield mode, None, None
    finally:
        for process in processes:
            process.terminate()
            process.join()


def await_start(pipe):
    with suppress(EOFError):  # it has said why, and the other modes can still be measured
        pipe.recv()


def take_turns(pipes, rounds):
    best = {}
    for _, batch, name in itertools.product(range(rounds), BATCHES, pipes):
        pipes[name].send(batch)
        rates = best.setdefault(batch, dict.fromkeys(pipes, 0.0))
        rates[name] = max(rates[name], pipes[name].recv())
    return best.items()


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["dense", "moe"])
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    add("--modes-at-once", type=int, default=1, metavar="N", help="as far as memory allows")
    add("--moe-layers", type=int, default=MODELS["moe"]["num_hidden_layers"], metavar="N")
    add("--rounds", type=int, default=ROUNDS, help="0 only fills the compilers' caches")
    add("--platform", choices=("cuda", "cpu"), default="cuda")
    add("--json", type=Path, metavar="FILE", help="append each row to this file")
    args = parser.parse_args()
    if min(args.modes_at_once, args.moe_layers) < 1 or args.rounds < 0:
        parser.error("--modes-at-once and --moe-layers start at 1, and --rounds at 0")
    args.contestants = list(dict.fromkeys(["ours", "torch", *args.contestants]))
    return args


def main():
    args, failed = parse(), []
    MODELS["moe"]["num_hidden_layers"] = args.moe_layers
    head = ["Model", "Mode", "Batch", *args.contestants, "ours / torch", "ours / best other"]
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for name, first in itertools.product(
        args.models, range(0, len(args.modes), args.modes_at_once)
    ):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(COMMON | MODELS[name]))
            for mode, batch, rates in compare(
                folder, args.modes[first:][: args.modes_at_once], args
            ):
                if rates is None:
                    failed.append(f"{name} in {mode} mode")
                    continue
                ours, *others = rates.values()
                ratio = ours / rates["torch"]
                cells = [name, mode, str(batch), *(f"{rate:,.0f}" for rate in rates.values())]
                print(
                    f"| {' | '.join(cells)} | {ratio:.2f} | {ours / max(others):.2f} |", flush=True
                )
                model = f"{name}, {MODELS[name]['num_hidden_layers']} layers"
                row = dict(model=model, mode=mode, batch=batch, tokens_per_second=rates)
                _rows.append(args.json, **row, ratio=ratio)
    if failed:
        sys.exit(f"An engine failed for {', '.join(failed)}; its error is above.")


if __name__ == "__main__":
    main()
