"""The default platform: it runs anywhere that torch does."""

from __future__ import annotations

import os
from typing import Any

import torch

from vllm_fl._log import info_once, warning_once
from vllm_fl.devices.cpu import host, openmp
from vllm_fl.devices.cpu.device import CPU, THREADS_KEY
from vllm_fl.platforms.portable import PortablePlatform


class CPUPlatform(PortablePlatform):
    fl_device = CPU()
    device_name = device_type = fl_device.type
    dispatch_key = fl_device.dispatch_key
    dist_backend = fl_device.collectives
    # vLLM places a Ray worker only by a resource that Ray numbers, which its CPUs are not.
    ray_device_key = "GPU"
    attention_backend = "vllm_fl.devices.cpu.attention.CPUAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        openmp.make_fork_safe()
        if vllm_config.parallel_config.use_ray:
            info_once(
                "on the CPU each Ray worker takes one logical GPU, which needs no hardware: "
                "start the cluster with `ray start --head --num-gpus WORKERS`"
            )
        elif getattr(vllm_config.parallel_config, "assigned_physical_gpu_ids", None):
            warning_once(
                "--device-ids has no effect on the CPU, whose workers share every core; "
                "start vLLM under taskset or numactl to confine it"
            )
        # Read here, in the front end: vLLM overwrites the variable for its workers.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        vllm_config.additional_config.setdefault(
            THREADS_KEY, int(threads) if threads.isdigit() else None
        )
        # Inductor fuses kernels horizontally for GPUs only, and asserts elsewhere.
        vllm_config.compilation_config.inductor_compile_config.update(
            combo_kernels=False, benchmark_combo_kernel=False
        )

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        pass

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return host.cores()
