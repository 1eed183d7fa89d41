"""What all our platforms share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from vllm.platforms.interface import Platform, PlatformEnum

from patchkit import ENVIRONMENT_VARIABLES
from vllm_fl import _patching, _selection, settings
from vllm_fl._errors import SetupError
from vllm_fl.compat import engine
from vllm_fl.device import Device
from vllm_fl.support import model_config, releases, required_patches

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class FLPlatform(Platform):
    """The base of all our platforms. It applies the global patches and installs our worker."""

    fl_device: ClassVar[Device]

    # Ray's older executor forwards only the variables that it is told about.
    additional_env_vars: ClassVar[list[str]] = [*ENVIRONMENT_VARIABLES, *settings.READ]

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:
            releases.require_supported(_patching.host_version())
        _patching.apply("global", role="front end")

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from vllm_fl.distributed import kernel_sync
        from vllm_fl.ops.policy import Policy

        Policy.read()  # a malformed variable should stop the front end, not a worker
        required_patches.require_in_front_end(vllm_config)
        model_config.check_rope(vllm_config.model_config)
        model_config.correct_video_normalization(vllm_config.model_config)
        if engine.remember(vllm_config):
            kernel_sync.open_folder(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_fl.worker.FLWorker"
        super().check_and_update_config(vllm_config)

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True


class RefusedPlatform(Platform):
    """A platform that raises the selection's error. vLLM would swallow one from ``register()``."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:  # with a parser, vLLM may only be about to print its help
            raise SetupError(_selection.current().reason)
