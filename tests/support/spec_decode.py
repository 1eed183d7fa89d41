"""More tiny models with draft heads, and the checks of speculative decoding."""

import collections
import itertools
import random
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from support import engines, logprob_checks, models
from vllm_fl.probes.spec_decode import DRAFTS, NGRAM, PIECES, eagle, target, token_alone

__all__ = ["NGRAM", "eagle"]

OPTIONS = dict(max_num_seqs=16, max_num_batched_tokens=96, max_model_len=192)


def llama_with_eagle3(folder):
    """This head is random, and is right only by chance."""
    model = models.tiny("llama", folder, vocab_size=len(PIECES), num_hidden_layers=8)
    models.tiny("llama", folder / "head", seed=1, vocab_size=len(PIECES), num_hidden_layers=1)
    path, size = folder / "head/model.safetensors", models.BASE["hidden_size"]
    head = {
        name.removeprefix("model.").replace("layers.0", "midlayer"): tensor
        for name, tensor in load_file(path).items()
    }
    for name in (f"midlayer.self_attn.{letter}_proj.weight" for letter in "qkv"):
        head[name] = head[name].tile(2)
    head |= {"midlayer.hidden_norm.weight": torch.ones(size), "fc.weight": torch.eye(size).tile(3)}
    save_file(head, path)
    return model, dict(method="eagle3", model=str(path.parent), num_speculative_tokens=DRAFTS)


def deepseek_with_mtp(folder, **settings):
    """Returns the model, which holds its head, and the ``speculative_config``."""
    model = target("deepseek", folder, first_k_dense_replace=0, **settings)
    weights = load_file(Path(model, "model.safetensors"))
    ones = weights["model.norm.weight"]
    head = {name.split(".", 3)[3]: x for name, x in weights.items() if ".layers.0." in name} | {
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
        "eh_proj.weight": token_alone(weights),
        **{f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")},
    }
    weights |= {f"model.layers.1.{name}": tensor.clone() for name, tensor in head.items()}
    save_file(weights, Path(model, "model.safetensors"), {"format": "pt"})
    models.edit_config(Path(model), num_nextn_predict_layers=1)
    return model, dict(method="mtp", num_speculative_tokens=DRAFTS)


def hybrid(shape, folder):
    """A model whose recurrent layers change little, so that a head without them is often right."""
    model = models.tiny(shape, folder, vocab_size=len(PIECES))
    if not shape.startswith("qwen"):
        return model, NGRAM
    weights = {name: x.clone() for name, x in load_file(Path(model, "model.safetensors")).items()}
    table = next(x for name, x in weights.items() if "embed_tokens" in name).normal_(0, 8)
    head = {
        f"mtp.layers.0.{name.partition('layers.2.')[2]}": x
        for name, x in weights.items()
        if "layers.2." in name
    }
    head["mtp.fc.weight"] = 8 * torch.eye(table.shape[1], 2 * table.shape[1])
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(table.shape[1])
    head["mtp.norm.weight"] = next(
        x for name, x in weights.items() if name.endswith("model.norm.weight")
    )
    save_file(
        weights | {name: x.clone() for name, x in head.items()},
        Path(model, "model.safetensors"),
        {"format": "pt"},
    )
    models.edit_config(Path(model), mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    return model, dict(method="mtp", num_speculative_tokens=DRAFTS)


def prompts(*lengths, seed=0):
    return models.random_prompts(*lengths, seed=seed, vocab=len(PIECES))


def counted(llm):
    """How many tokens were drafted so far, and how many of them kept."""
    names = ("draft", "accepted")
    return torch.tensor([engines.metric(llm, f"vllm:spec_decode_num_{n}_tokens") for n in names])


def answers(llm, steps=20):
    """Prefills in chunks beside drafts. The last request runs into the end of the context."""
    batch = prompts(1, 2, 15, 70, 130, OPTIONS["max_model_len"] - steps)
    return logprob_checks.answers(engines.generate(llm, batch, logprob_checks.params(steps)))


def constrained(llm):
    """Greedy tokens under each setting that looks back at the output, all in one batch."""
    from vllm.sampling_params import StructuredOutputsParams  # which vLLM 0.10 lacks

    pairs = ["".join(pair) for pair in itertools.product("abcdefghijklm", string.ascii_lowercase)]
    settings = dict(
        plain={},
        frequency=dict(frequency_penalty=0.4),
        presence=dict(presence_penalty=1.5),
        repetition=dict(repetition_penalty=1.6),
        bad_words=dict(bad_words=random.Random(0).sample(pairs, 60)),
        grammar=dict(structured_outputs=StructuredOutputsParams(regex="([a-r]{3}[g-z01]{2}){8}")),
    )
    batch = prompts(9, 30, seed=1)
    cases = [(name, prompt) for prompt in batch for name in settings]
    common = dict(temperature=0, max_tokens=40)
    params = [
        SamplingParams(**common, **settings[name], ignore_eos=name != "grammar")
        for name, _ in cases
    ]
    outputs = engines.generate(llm, [prompt for _, prompt in cases], params)
    found = collections.defaultdict(list)
    for (name, _), output in zip(cases, outputs, strict=True):
        found[name].append(list(output.outputs[0].token_ids))
    return dict(found)


SAMPLING = dict(temperature=1.5, top_k=3, max_tokens=4, ignore_eos=True, detokenize=False)


def samples(llm, count):
    params = [SamplingParams(seed=seed, **SAMPLING) for seed in range(count)]
    outputs = engines.generate(llm, prompts(60, seed=2) * count, params)
    return [tuple(output.outputs[0].token_ids) for output in outputs]


def surprise(found, logits_of):
    """Pearson's test of whole answers against transformers' chances. Returns its p-value."""
    (prompt,), chances = prompts(60, seed=2), {(): 1.0}
    for _ in range(SAMPLING["max_tokens"]):
        longer = {}
        for answer, chance in chances.items():
            best = logits_of([*prompt, *answer])[-1].float().topk(SAMPLING["top_k"])
            shares = (best.values / SAMPLING["temperature"]).softmax(0).tolist()
            for token, share in zip(best.indices.tolist(), shares, strict=True):
                longer[(*answer, token)] = chance * share
        chances = longer
    counts = collections.Counter(found)
    assert set(counts) <= set(chances)
    cells = torch.tensor([(counts[answer], p * len(found)) for answer, p in chances.items()])
    rare = cells[:, 1] < 5
    seen, expected = torch.cat([cells[~rare], cells[rare].sum(0, keepdim=True)]).T
    statistic = ((seen - expected).square() / expected.clamp(min=1e-9)).sum()
    return torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2).item()
