"""A request for each sampling option, and the distributions that transformers gives for them."""

import torch
import transformers as hf
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from support import models

STEPS = 6
FIRST_LETTER = 0x100
END = models.BASE["eos_token_id"]


def text(*tokens):
    return "".join(chr(FIRST_LETTER + token) for token in tokens)


def tokenizer(folder, size):
    """Each token is one letter, so that a grammar or a bad word names tokens exactly."""
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    letters = Tokenizer(BPE({text(token): token for token in range(size)}, []))
    letters.decoder = decoders.Fuse()
    hf.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=text(END)).save_pretrained(
        folder
    )
    return str(folder)


def _one_of(tokens):
    return f"({'|'.join(text(*tokens))})"


FEW = [5, 6, 7, 31]
OPTIONS = {
    "greedy": dict(temperature=0),
    "unseeded": dict(seed=None),
    "temperature": dict(temperature=0.6),
    "hot": dict(temperature=2.0),
    "top_k": dict(top_k=7),
    "top_p": dict(top_p=0.6),
    "top_k and top_p": dict(top_k=20, top_p=0.8, temperature=1.5),
    "min_p": dict(min_p=0.2),
    "allowed_token_ids": dict(allowed_token_ids=FEW),
    "logit_bias": dict(logit_bias={1: 4.0, 9: -3.0, 511: 6.0}),
    "repetition_penalty": dict(repetition_penalty=3.0),
    "counted penalties": dict(allowed_token_ids=FEW, frequency_penalty=0.7, presence_penalty=-1.5),
    "min_tokens": dict(min_tokens=3, stop_token_ids=[9], logit_bias={9: 15.0}),
    "bad_words": dict(allowed_token_ids=FEW, bad_words=[text(5), text(6, 7), text(7, 31, 6)]),
    "grammar": dict(regex=f"({_one_of(range(28, 36))}{_one_of(range(60, 64))})+{text(3)}"),
}


def params(name):
    options = dict(seed=2**40 + 1, logprobs=-1, max_tokens=STEPS) | OPTIONS[name]
    if regex := options.pop("regex", None):
        options["structured_outputs"] = StructuredOutputsParams(regex=regex)
    return SamplingParams(**options)


def expected(name, logits, prompt, output):
    """The log probabilities of the token that follows ``output``."""
    option, size = OPTIONS[name].get, len(logits)
    allowed = option("allowed_token_ids", range(size))
    if option("regex"):
        allowed = range(60, 64) if len(output) % 2 else [*range(28, 36), *[3] * bool(output)]
        allowed = [END] if 3 in output else allowed
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=size)
    penalty = option("frequency_penalty", 0) * counts + option("presence_penalty", 0) * (counts > 0)
    bias = [[[token], value] for token, value in option("logit_bias", {}).items()]
    words = [[ord(letter) - FIRST_LETTER for letter in word] for word in option("bad_words", ())]
    stops = [END, *option("stop_token_ids", ())]
    processors = [
        hf.SuppressTokensLogitsProcessor(sorted({*range(size)} - {*allowed})),
        bias and hf.SequenceBiasLogitsProcessor(bias),
        hf.MinNewTokensLengthLogitsProcessor(len(prompt), option("min_tokens", 0), stops),
        hf.RepetitionPenaltyLogitsProcessor(option("repetition_penalty", 1.0)),
        lambda ids, scores: scores - penalty,
        words and hf.NoBadWordsLogitsProcessor(words),
        hf.TemperatureLogitsWarper(option("temperature") or 1.0),
        hf.MinPLogitsWarper(option("min_p", 0.0)),
        hf.TopKLogitsWarper(option("top_k", size)),
        hf.TopPLogitsWarper(option("top_p", 1.0)),
    ]
    scores = logits[None]
    for processor in filter(None, processors):
        scores = processor(torch.tensor([prompt + output]), scores)
    return scores[0].log_softmax(dim=0)
