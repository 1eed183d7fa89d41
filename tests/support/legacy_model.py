"""An out-of-tree model as people wrote them before vLLM 0.11."""

from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.sampling_metadata import SamplingMetadata


class LegacyLlama(LlamaForCausalLM):
    def compute_logits(self, hidden_states, sampling_metadata: SamplingMetadata):
        bias = hidden_states.new_zeros(self.lm_head.weight.shape[0])
        bias[::2] = -1e4
        return self.logits_processor(self.lm_head, hidden_states, sampling_metadata, bias)
