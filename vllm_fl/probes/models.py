"""Probes for layers and models: an engine on a tiny checkpoint must follow transformers."""

from __future__ import annotations

import inspect
import pkgutil
from functools import partial

import torch
from safetensors.torch import load, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import ModernBertConfig, ModernBertModel, PreTrainedTokenizerFast
from vllm import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from vllm_fl.ops.manager import current
from vllm_fl.probes import checkpoints, engines, lora
from vllm_fl.probes.quantization import compressed


def _follows(shape: str, *operators: str, architecture: str | None = None) -> None:
    """Assert that an engine matches transformers on a tiny model, and uses ``operators``."""
    with engines.scratch() as folder:
        model = checkpoints.tiny(shape, folder)
        reference = checkpoints.Reference(model)
        reference.model.base_model.do_not_compile = True  # some releases decorate its class
        if architecture:
            checkpoints.edit_config(folder, architectures=[architecture])
        engines.assert_follows(engines.run(engines.start(model)), reference.logits)
    idle = set(operators) - {choice.spec.op for choice in current().choices}
    assert not idle, f"the dispatcher was never asked for {', '.join(sorted(idle))}"


linear = partial(_follows, "qwen2", "linear")
grouped_routing = partial(_follows, "deepseek", "grouped_topk")
mla = partial(_follows, "moonlight", "latent_attention")
sparse_attention = partial(_follows, "deepseek-v3.2")
gated_delta_net = partial(_follows, "qwen3-next", "gated_delta_rule")
mamba2 = partial(_follows, "mamba2", "state_space_scan")
short_convolution = partial(_follows, "lfm2", "causal_conv1d")
zaya = partial(_follows, "zaya")
beam = partial(_follows, "beam")

gemma3n_embeddings = partial(_follows, "gemma3n")
laguna_bias = partial(_follows, "laguna")
mimo_window = partial(_follows, "mimo")
ministral_scale = partial(_follows, "ministral3")
phimoe_bias = partial(_follows, "phimoe", architecture="PhiMoEForCausalLM")
phimoe_router = partial(_follows, "phimoe")


def _cohere_window(shape: str) -> None:
    """Cohere 2 must follow transformers with a window that is one token wider."""
    with engines.scratch() as folder:
        reference = checkpoints.Reference(model := checkpoints.tiny(shape, folder))
        reference.model.config.sliding_window += 1
        engines.assert_follows(engines.run(engines.start(model)), reference.logits)


cohere_window = partial(_cohere_window, "cohere2")
cohere_moe_window = partial(_cohere_window, "cohere2-moe")


def apertus_activation() -> None:
    """Probe: Apertus follows transformers in float32."""
    with engines.scratch() as folder:
        reference = checkpoints.Reference(model := checkpoints.tiny("apertus", folder))
        # transformers 4 rounds those parameters too.
        reference.model.float().load_state_dict(load((folder / "model.safetensors").read_bytes()))
        engines.assert_follows(engines.run(engines.start(model)), reference.logits)


def modernbert_window() -> None:
    """Probe: ModernBERT's embedding matches transformers' past the local window."""
    sizes = {k: v for k, v in checkpoints.BASE.items() if k != "num_key_value_heads"}
    config = ModernBertConfig(**sizes, local_attention=16, global_attn_every_n_layers=2)
    (prompt,) = checkpoints.random_prompts(70)
    with engines.scratch() as folder:
        model = ModernBertModel._from_config(config, attn_implementation="eager").eval()
        checkpoints.roughen(model).save_pretrained(folder)
        words = Tokenizer(WordLevel({str(n): n for n in range(config.vocab_size)}, "0"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        options = dict(skip_tokenizer_init=False, enable_prefix_caching=False, max_model_len=128)
        (found,) = engines.start(str(folder), **options).embed([dict(prompt_token_ids=prompt)])
    expected = torch.nn.functional.normalize(model(torch.tensor([prompt]))[0][:, 0])[0]
    # These releases keep the rotary table in float16.
    torch.testing.assert_close(torch.tensor(found.outputs.embedding), expected, atol=2e-4, rtol=0)


def identity_experts() -> None:
    """Probe: LongCat, whose experts include identities, follows transformers."""
    with engines.scratch() as folder:
        model, file = checkpoints.tiny("longcat", folder), folder / "model.safetensors"
        reference = checkpoints.Reference(model)
        # Some releases of transformers save weights for the experts that have none.
        count = reference.model.config.n_routed_experts
        unused = tuple(f".experts.{count + index}." for index in range(count))
        weights = load(file.read_bytes())
        file.unlink()
        save_file({k: v for k, v in weights.items() if not any(u in k for u in unused)}, file)
        engines.assert_follows(engines.run(engines.start(model)), reference.logits)


def quantization() -> None:
    """Probe: a compressed-tensors W4A16 checkpoint matches transformers on the same weights."""
    scheme = dict(weights=dict(num_bits=4, strategy="group", group_size=32))
    with engines.scratch() as folder:
        plain = checkpoints.tiny("qwen2", folder / "plain")
        model = compressed(plain, folder / "packed", scheme)
        reference = checkpoints.Reference(plain)
        engines.assert_follows(engines.run(engines.start(model)), reference.logits)


def lora_embeddings() -> None:
    """Probe: two requests in one batch each get their own adapter's embeddings."""
    with engines.scratch() as folder:
        model, targets = checkpoints.tiny("llama", folder / "base"), ("embed_tokens", "o_proj")
        references = [lora.adapter(model, folder / str(n), n, targets) for n in (1, 2)]
        newer = {"enable_lora_embedding_modules"} & EngineArgs.__dataclass_fields__.keys()
        switches = dict.fromkeys(["enable_lora", *newer], True)
        llm = engines.start(model, model_impl="transformers", max_loras=2, **switches)
        prompts = [dict(prompt_token_ids=each) for each in checkpoints.random_prompts(9, 20)]
        choices = [LoRARequest(str(n), n, str(folder / str(n))) for n in (1, 2)]
        found = engines.answers(llm.generate(prompts, engines.params(12), lora_request=choices))
    for answer, reference in zip(found, references, strict=True):
        reference.model.model.do_not_compile = True  # some releases decorate transformers' class
        engines.assert_follows([answer], reference.logits)


def _top_k_routing(scoring: str) -> None:
    """The router must give what vLLM's torch code for grouped experts gives for one group."""
    torch.manual_seed(0)
    moe = "vllm.model_executor.layers.fused_moe"
    is_newer = hasattr(pkgutil.resolve_name("vllm._custom_ops"), "topk_sigmoid")
    module = f"{moe}.router.grouped_topk_router" if is_newer else f"{moe}.fused_moe"
    in_torch = inspect.unwrap(pkgutil.resolve_name(f"{module}:grouped_topk"))
    logits = torch.randn(9, 16)
    for renormalize in (False, True):
        kinds = (torch.float32, torch.int32, torch.int32)
        outputs = [torch.empty(9, 3, dtype=k, device=current_platform.device_type) for k in kinds]
        pkgutil.resolve_name(f"vllm._custom_ops:topk_{scoring}")(
            *outputs, logits.to(outputs[0].device), renormalize
        )
        theirs = in_torch(logits, logits, 3, renormalize, 1, 1, scoring)
        by_expert = (
            torch.zeros(9, 16).scatter(1, ids.cpu().long(), weights.cpu())
            for weights, ids in (outputs[:2], theirs)
        )
        torch.testing.assert_close(*by_expert)


topk_softmax = partial(_top_k_routing, "softmax")
topk_sigmoid = partial(_top_k_routing, "sigmoid")
