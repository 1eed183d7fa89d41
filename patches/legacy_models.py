"""Out-of-tree models from before vLLM 0.11, whose ``compute_logits`` takes more than today's."""

from patchkit import AliasModule, Patch, Ref, Wrap, WrapCall
from vllm_fl.guards import active

_REMOVE_WHEN = "Out-of-tree models no longer take sampling_metadata."

PATCHES = [
    Patch(
        id="models.compute-logits",
        target="vllm.model_executor.model_loader.utils:initialize_model",
        change=WrapCall("model_class", Ref("vllm_fl.models.legacy:initialize_model"), count=2),
        versions=">=0.11",
        guard=active,
        # Not a group, which would import the loader from inside a layer's module. The model
        # runner imports the logits processor before any model is built.
        requires=["models.logits-processor"],
        why="Passes sampling_metadata=None to a model whose compute_logits still requires it.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="models.logits-processor",
        target="vllm.model_executor.layers.logits_processor:LogitsProcessor.forward",
        change=Wrap(Ref("vllm_fl.models.legacy:process_logits")),
        versions=">=0.11",
        guard=active,
        why="Such a model hands the argument on, where vLLM would take it for the bias.",
        remove_when=_REMOVE_WHEN,
    ),
    Patch(
        id="models.sampling-metadata",
        target="vllm.model_executor.sampling_metadata",
        change=AliasModule("vllm_fl.models.legacy"),
        versions=">=0.11",
        guard=active,
        why="Such a model imports SamplingMetadata from this module, which vLLM removed.",
        remove_when=_REMOVE_WHEN,
    ),
]
