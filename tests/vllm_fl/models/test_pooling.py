"""Embeddings, classification and reranking equal transformers'."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from support import engines, logprob_checks, models, pooling, server
from support.releases import NEWEST

pytestmark = pytest.mark.engine

PROMPTS = models.random_prompts(1, 2, 15, 17, 16, 70, 130, 150)
REQUESTS = [dict(prompt_token_ids=prompt) for prompt in PROMPTS]


def expected(model):
    return pooling.outputs(model, [dict(input_ids=prompt) for prompt in PROMPTS])


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_the_real_embedder_through_the_api():
    with server.forked(models.published(pooling.EMBEDDER), "--dtype", "float32") as http:
        response = http.post("/v1/embeddings", json=dict(input=pooling.TEXTS)).raise_for_status()
    found = torch.tensor([each["embedding"] for each in response.json()["data"]])
    tokenizer = AutoTokenizer.from_pretrained(models.published(pooling.EMBEDDER))
    states = pooling.outputs(models.published(pooling.EMBEDDER), map(tokenizer, pooling.TEXTS))
    means = F.normalize(torch.stack([each.mean(dim=0) for each in states]))
    torch.testing.assert_close(found, means, atol=1e-5, rtol=0)


@pytest.mark.nightly
def test_the_real_reranker_through_the_api():
    query = "What is the capital of France?"
    with server.forked(models.published(pooling.RERANKER), "--dtype", "float32") as http:
        response = http.post("/v1/rerank", json=dict(query=query, documents=pooling.TEXTS))
    found = {each["index"]: each["relevance_score"] for each in response.json()["results"]}
    tokenizer = AutoTokenizer.from_pretrained(models.published(pooling.RERANKER))
    logits = pooling.outputs(
        models.published(pooling.RERANKER), [tokenizer(query, text) for text in pooling.TEXTS]
    )
    assert next(iter(found)) == 1
    # Its configuration asks for no activation.
    assert found == pytest.approx({n: each.item() for n, each in enumerate(logits)}, abs=1e-3)


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_classification(tmp_path):
    model = pooling.tiny("bert-classifier", tmp_path)
    with engines.running(model, max_model_len=256) as llm:
        found = torch.tensor([each.outputs.probs for each in llm.classify(REQUESTS)])
    torch.testing.assert_close(
        found.log(), torch.stack(expected(model)).log_softmax(dim=1), atol=1e-3, rtol=0
    )


@pytest.mark.nightly
@pytest.mark.releases(">=0.32")  # before, models.modernbert-window has a probe for it
def test_an_encoder_with_a_window(tmp_path):
    model = pooling.tiny("modernbert", tmp_path)
    with engines.running(model, max_model_len=256) as llm:
        found = torch.tensor([each.outputs.embedding for each in llm.embed(REQUESTS)])
    firsts = F.normalize(torch.stack([states[0] for states in expected(model)]))
    torch.testing.assert_close(found, firsts, atol=1e-5, rtol=0)


@pytest.mark.nightly
def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(tmp_path):
    model = pooling.tiny("qwen3", tmp_path)
    lasts = F.normalize(torch.stack([states[-1] for states in expected(model)]))
    models.edit_config(tmp_path, architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    options = logprob_checks.OPTIONS | dict(max_num_batched_tokens=64, runner="pooling")
    with engines.running(model, **options) as llm:
        for _ in range(2):
            outputs = llm.embed(REQUESTS)
            found = torch.tensor([each.outputs.embedding for each in outputs])
            torch.testing.assert_close(found, lasts, atol=1e-5, rtol=0)
    assert outputs[-1].num_cached_tokens > 100


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
def test_a_sleeping_engine_says_why_it_does_not_embed(tmp_path):
    model, prompts = pooling.tiny("bert", tmp_path), REQUESTS[:3]
    with engines.running(model, enable_sleep_mode=True) as llm:
        before = [each.outputs.embedding for each in llm.embed(prompts)]
        llm.sleep(level=1)
        with pytest.raises(RuntimeError, match="the engine is asleep"):
            llm.embed(prompts)
        llm.wake_up()
        after = [each.outputs.embedding for each in llm.embed(prompts)]
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
