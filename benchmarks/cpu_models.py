"""Speed of a hybrid model, of embeddings and of LoRA on the CPU. It needs vLLM.

    python benchmarks/cpu_models.py [--rounds N] [--parts hybrid embeddings lora]

All is float32 on the same number of threads. The sides take turns, each round has new prompts so
that the prefix cache never helps, and each side's best round counts. It exits with 1 on a miss.

hybrid      Four layers of Qwen3-Next-80B at their published widths (three linear, one full), with
            random weights, 32 of the 512 experts and a vocabulary of 8,192. Beside
            transformers.generate: a prefill of 1,024 tokens, and decoding for 1 and 16 requests,
            which is the time for 33 tokens less that for one.
embeddings  all-MiniLM-L6-v2 on 256 texts of 8 to 250 tokens. transformers gets the best of batches
            of 8 and 32, sorted by length as sentence-transformers sorts them.
lora        Two layers of Llama 3 8B, likewise random. 16 requests of 64 + 32 tokens, a quarter each
            on three adapters of rank 16 and on the base, beside an engine without --enable-lora.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vllm_fl.settings import LOOPBACK

VOCAB = 8192
DRAW = random.Random(0)


def prompts(*lengths):
    return [[DRAW.randrange(1000, VOCAB) for _ in range(length)] for length in lengths]


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def best(rounds, lengths, *sides):
    """Each side's shortest time, after a round to warm up."""
    times = []
    for _ in range(rounds + 1):
        batch = prompts(*lengths)
        times.append([seconds(side, batch) for side in sides])
    return [min(column) for column in zip(*times[1:], strict=True)]


@contextmanager
def engine(model, **options):
    import vllm

    llm = vllm.LLM(str(model), dtype="float32", **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def random_model(family, folder, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCAB, **settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).float().eval()
    model.save_pretrained(folder)
    model.generation_config.eos_token_id = None
    return model


def generate(llm, count, batch, adapters=None):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    requests = [dict(prompt_token_ids=prompt) for prompt in batch]
    outputs = llm.generate(requests, params, lora_request=adapters, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def hybrid(folder, rounds):
    import torch

    model = random_model("Qwen3Next", folder, num_hidden_layers=4, num_experts=32)

    def theirs(count, batch):
        ids = torch.tensor(batch)
        options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return model.generate(ids, **options)[:, -count:].tolist()

    sizes = dict(max_model_len=2048, max_num_seqs=16, enable_prefix_caching=False)
    with engine(folder, skip_tokenizer_init=True, **sizes) as llm:
        ours, check = partial(generate, llm), prompts(100)
        assert ours(4, check) == theirs(4, check), "the two disagree"
        times = best(rounds, [1024], partial(ours, 1), partial(theirs, 1))
        yield "Qwen3-Next, prefill", *(1024 / each for each in times), 1
        for size in (1, 16):
            sides = [partial(side, count) for side in (ours, theirs) for count in (33, 1)]
            a, b, c, d = best(rounds, [8] * size, *sides)
            yield f"Qwen3-Next, {size} decoding", 32 * size / (a - b), 32 * size / (c - d), 1


def embeddings(folder, rounds):
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()

    @torch.inference_mode()
    def theirs(size, texts):
        texts, found = sorted(texts, key=len), []
        for start in range(0, len(texts), size):
            rows = list(map(torch.tensor, texts[start : start + size]))
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            states = model(ids, attention_mask=ids != 0).last_hidden_state
            found.append(torch.nn.functional.normalize((states * (ids != 0)[..., None]).sum(dim=1)))
        return torch.cat(found)

    def ours(texts):
        outputs = llm.embed([dict(prompt_token_ids=text) for text in texts], use_tqdm=False)
        return torch.tensor([output.outputs.embedding for output in outputs])

    lengths = [DRAW.randint(8, 250) for _ in range(256)]
    with engine(name) as llm:
        check = prompts(9, 60)
        torch.testing.assert_close(ours(check), theirs(8, check), atol=1e-4, rtol=0)
        first, *others = best(rounds, lengths, ours, partial(theirs, 8), partial(theirs, 32))
    yield "Embeddings", sum(lengths) / first, sum(lengths) / min(others), 1


def lora(folder, rounds):
    import torch
    from safetensors.torch import save_file
    from vllm.lora.request import LoRARequest

    widths = dict(hidden_size=4096, intermediate_size=14_336, num_key_value_heads=8)
    model = random_model("Llama", folder, num_hidden_layers=2, **widths)
    shapes = {n: x.weight.shape for n, x in model.named_modules() if n.endswith("_proj")}
    del model
    choices = [None]
    for number in (1, 2, 3):
        (place := folder / f"adapter-{number}").mkdir()
        weights = {}
        for name, (rows, columns) in shapes.items():
            weights[f"base_model.model.{name}.lora_A.weight"] = torch.randn(16, columns) / 20
            weights[f"base_model.model.{name}.lora_B.weight"] = torch.randn(rows, 16) / 20
        save_file(weights, place / "adapter_model.safetensors")
        targets = sorted({name.rpartition(".")[2] for name in shapes})
        config = dict(peft_type="LORA", r=16, lora_alpha=16, target_modules=targets, bias="none")
        (place / "adapter_config.json").write_text(json.dumps(config))
        choices.append(LoRARequest(str(number), number, str(place)))
    options = dict(skip_tokenizer_init=True, max_model_len=256, enable_prefix_caching=False)
    with (
        engine(folder, **options) as base,
        engine(folder, enable_lora=True, max_loras=3, **options) as llm,
    ):
        adapted = partial(generate, llm, 32, adapters=choices * 4)
        assert len({tuple(each) for each in adapted(prompts(8) * 16)}) == 4, "an adapter is idle"
        times = best(rounds, [64] * 16, adapted, partial(generate, base, 32))
    yield "LoRA, beside our base", *(16 * 32 / each for each in times), 0.75


def main():
    parts = {part.__name__: part for part in (hybrid, embeddings, lora)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    os.environ.update(LOOPBACK, VLLM_LOGGING_LEVEL="WARNING")
    import torch
    import transformers
    import vllm

    from vllm_fl.devices.cpu import host

    threads = int(os.environ.get("OMP_NUM_THREADS") or host.cores())
    torch.set_num_threads(threads)
    versions = f"vllm {vllm.__version__}, transformers {transformers.__version__}"
    print(f"{versions}, {threads} threads of {host.processor()}\n")
    print(
        "| Load | Ours, tokens/s | The other | Ratio | Target |\n|---|---|---|---|---|", flush=True
    )
    missed = False
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            for load, ours, other, target in parts[name](Path(folder), args.rounds):
                print(
                    f"| {load} | {ours:.1f} | {other:.1f} | {ours / other:.2f} | {target} |",
                    flush=True,
                )
                missed |= ours / other < target
    sys.exit(missed)


if __name__ == "__main__":
    main()
