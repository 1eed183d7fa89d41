import pytest
import torch
from vllm import ModelRegistry

import vllm_fl
from support import engines, models

pytestmark = pytest.mark.engine


def test_a_model_that_requires_sampling_metadata_generates(tmp_path):
    vllm_fl.apply_global_patches()
    from support.legacy_model import LegacyLlama

    ModelRegistry.register_model("LegacyLlama", LegacyLlama)
    model, prompts = models.tiny("llama", tmp_path), models.random_prompts(5, 30)
    reference = models.Reference(model)
    bias = torch.zeros(models.VOCAB).index_fill(0, torch.arange(0, models.VOCAB, 2), -1e4)
    reference.model.lm_head.bias = torch.nn.Parameter(bias)
    models.edit_config(tmp_path, architectures=["LegacyLlama"])

    with engines.running_tiny(model) as llm:
        assert engines.greedy(llm, prompts, 12) == reference.greedy(prompts, 12)
