"""Sets the variables that torch and vLLM read as they are imported, then runs the command."""

import os
import sys
import tempfile

from vllm_fl.settings import LOOPBACK

with tempfile.TemporaryDirectory(prefix="fl-") as private:
    os.environ.update(
        LOOPBACK,
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        OMP_NUM_THREADS="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_FL_PLATFORM="cpu",
        VLLM_CACHE_ROOT=private,
        PATCHKIT_STATUS_DIR=private,
    )
    from model_census.command import main

    sys.exit(main())
