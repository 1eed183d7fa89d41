"""The vLLM platform for the CPU. It is the default, and runs anywhere that torch does."""

from __future__ import annotations

import os
from multiprocessing import parent_process
from typing import TYPE_CHECKING

from vllm_fl import settings
from vllm_fl._log import info_once, warning_once
from vllm_fl.compat import engine
from vllm_fl.devices.cpu import host
from vllm_fl.devices.cpu.device import CPU, THREADS_KEY
from vllm_fl.platforms.portable import PortablePlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CPUPlatform(PortablePlatform):
    """The platform for the CPU: it shares the cores out among workers and engines."""

    fl_device = CPU()
    # vLLM places Ray workers only by a resource with device ids, which Ray's CPUs lack.
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        super().check_and_update_config(vllm_config)
        host.make_fork_safe()
        parallel = vllm_config.parallel_config
        if parallel.use_ray:
            info_once(
                "on the CPU each Ray worker takes one logical GPU, which needs no hardware: "
                "start the cluster with `ray start --head --num-gpus WORKERS`"
            )
            settings.HOST_CHANNEL.apply()
        elif getattr(parallel, "assigned_physical_gpu_ids", None) and not parent_process():
            # Warn only in the front end: in an engine's process, vLLM itself may assign the ids.
            warning_once(
                "--device-ids has no effect on the CPU, whose workers share every core; "
                "start vLLM under taskset or numactl to confine it"
            )
        # Read here, in the front end: vLLM overwrites the variable for its workers.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        share = None
        if (count := engine.on_this_machine(vllm_config)) > 1:
            share = max(1, host.cores() // (count * parallel.local_world_size))
        vllm_config.additional_config.setdefault(
            THREADS_KEY, int(threads) if threads.isdigit() else share
        )
        # Inductor fuses kernels horizontally for GPUs only, and asserts elsewhere.
        vllm_config.compilation_config.inductor_compile_config.update(
            combo_kernels=False, benchmark_combo_kernel=False
        )

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return host.cores()
