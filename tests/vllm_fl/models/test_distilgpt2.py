import pytest

from support import engines, models

pytestmark = [pytest.mark.engine, pytest.mark.nightly(also_in_ci=["0.13.0"])]


def test_layers_named_attn_attn_give_transformers_tokens():
    with engines.running(models.published(models.DISTILGPT2)) as llm:
        texts = ["The history of the city begins", "In a shocking finding, scientists " * 5]
        prompts = [llm.get_tokenizer().encode(text) for text in texts]
        expected = models.Reference(models.published(models.DISTILGPT2)).greedy(prompts, 20)
        assert engines.greedy(llm, prompts, 20) == expected
        assert llm.collective_rpc("probe_graphs") == [1]
        (layers,) = llm.collective_rpc("probe_attention")
        assert sorted(layers) == [f"transformer.h.{n}.attn.attn" for n in range(6)]
