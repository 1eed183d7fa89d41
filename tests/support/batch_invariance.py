"""A script: the log probabilities of one prompt, alone and then in a batch."""

import json
import sys

from vllm import SamplingParams

from support import engines, models

if __name__ == "__main__":
    prompts = models.random_prompts(33, 7, 90, 150)
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, detokenize=False)
    with engines.running_tiny(
        sys.argv[1],
        dtype="bfloat16",
        enforce_eager=True,
        enable_prefix_caching=False,
        attention_config=dict(backend="FLASH_ATTN"),
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.05,
    ) as llm:
        firsts = [engines.generate(llm, batch, params)[0] for batch in (prompts[:1], prompts)]
    print("RESULT", json.dumps([first.outputs[0].cumulative_logprob for first in firsts]))
