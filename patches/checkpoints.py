"""Checkpoints: quantized ones, and those that vLLM would silently load or run wrongly."""

from patchkit import Edit, Patch, Ref, Wrap
from vllm_fl.guards import active, on_ascend, on_cpu, without_vllm_kernels

_CONFIG = "vllm.config.model"
_LOADER = "vllm.model_executor.model_loader"
_MODELSLIM = "vllm_fl.layers.quantization.modelslim"

PATCHES = [
    Patch(
        id="checkpoints.whole",
        target=f"{_LOADER}.default_loader:DefaultModelLoader.load_weights",
        change=Edit(
            "model.load_weights(self.get_all_weights(model_config, model))",
            "checked(model, model_config, self.get_all_weights(model_config, model))",
            names={"checked": Ref("vllm_fl.models.loading:load_weights")},
        ),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="a quantized checkpoint",
        why="Stops the start if the checkpoint lacks a tensor, or has one that would be left out.",
        remove_when="vLLM checks both, for every layer and every model.",
    ),
    Patch(
        id="checkpoints.formats",
        target=f"{_CONFIG}:ModelConfig._verify_quantization",
        change=Wrap(Ref("vllm_fl.layers.quantization:check_format")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        why="Reads ModelSlim's description, and refuses 4-bit experts beside FP8. "
        "`quantization_config` leaves both out.",
        remove_when="vLLM asks the platform for a checkpoint's quantization.",
    ),
    Patch(
        id="checkpoints.modelslim-tensors",
        target=f"{_LOADER}.default_loader:DefaultModelLoader.get_all_weights",
        change=Wrap(Ref(f"{_MODELSLIM}:get_all_weights")),
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="a ModelSlim checkpoint",
        why="Joins the tensors of static W8A8 into a scale and a bias, and reads older names.",
        remove_when="vLLM lets a quantization method transform the checkpoint's tensors.",
    ),
    Patch(
        id="checkpoints.modelslim-biases",
        target=f"{_LOADER}.utils:initialize_model",
        change=Wrap(Ref(f"{_MODELSLIM}:initialize_model")),
        aliases=True,
        versions=">=0.13",
        phase="worker",
        guard=without_vllm_kernels,
        needed_for="a ModelSlim checkpoint",
        why="Adds the biases that smoothing gives to norms and linear layers.",
        remove_when="vLLM lets a quantization method add parameters to any layer.",
    ),
    Patch(
        id="checkpoints.dynamic-rope",
        target=f"{_CONFIG}:_get_and_verify_max_len",
        change=Wrap(Ref("vllm_fl.support.model_config:without_dynamic_rope")),
        versions=">=0.13",
        guard=active,
        needed_for="dynamic RoPE",
        why="Keeps to the trained length. vLLM would scale a whole batch by its longest request.",
        remove_when="vLLM scales each request by its own length.",
    ),
    Patch(
        id="checkpoints.cpu-dtype",
        target=f"{_CONFIG}:_resolve_auto_dtype",
        change=Wrap(Ref("vllm_fl.devices.cpu.device:resolve_auto_dtype")),
        versions=">=0.13",
        guard=on_cpu,
        why="`--dtype auto` would compute a bfloat16 checkpoint in bfloat16, which is slower here, "
        "and less exact.",
        remove_when="vLLM asks the platform for a checkpoint's dtype.",
    ),
    Patch(
        id="checkpoints.310p-dtype",
        target=f"{_CONFIG}:_resolve_auto_dtype",
        change=Wrap(Ref("vllm_fl.devices.ascend.platform:resolve_auto_dtype")),
        versions=">=0.13",
        guard=on_ascend,
        why="Refuses a model that overflows float16, in which the 310P multiplies float32 too.",
        remove_when="vLLM asks the platform for a checkpoint's dtype.",
    ),
    # Listed before this method's other hooks: it wraps the call, whose name they must see.
    Patch(
        id="checkpoints.stale-caches",
        target="vllm.v1.engine.core:EngineCore.collective_rpc",
        change=Wrap(Ref("vllm_fl.models.change_detection:collective_rpc")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        needed_for=("weight transfer", "a FRACTAL_NZ weight"),
        why="Drops the prefix cache after `reload_weights` or an extension has changed the model.",
        remove_when="vLLM's engine core knows when the weights change.",
    ),
    Patch(
        id="quantization.methods",
        target="vllm.model_executor.layers.quantization:get_quantization_config",
        change=Wrap(Ref("vllm_fl.layers.quantization:config_class")),
        versions=">=0.13",
        guard=without_vllm_kernels,
        needed_for="quantization",
        probe=Ref("vllm_fl.probes.models:quantization"),
        why=(
            "Reads quantized checkpoints for our operators, and refuses other schemes by name. "
            "Registering a method would still import all of vLLM's own, and let them claim it."
        ),
        remove_when="vLLM asks the platform for a checkpoint's quantization method.",
    ),
]
