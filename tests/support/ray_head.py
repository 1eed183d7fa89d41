"""A one-node Ray cluster that talks to loopback only. It lives until it is terminated."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from patchkit import Patch, Replace
from patchkit.testing import applied
from support.server import stop

NO_DASHBOARD = Patch(
    id="no-dashboard",
    target="ray._private.node:Node.start_api_server",
    change=Replace(lambda *args, **kwargs: None),
    why="That process probes cloud metadata addresses, even with usage statistics off.",
)


@contextmanager
def cluster(workers=2):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # it holds sockets
        address = Path(short, "address")
        command = [sys.executable, "-m", __name__, address, str(workers)]
        # At their usual niceness, Ray's workers starve beside other tests.
        with patch.dict(os.environ, RAY_TMPDIR=short, RAY_worker_niceness="0"):
            head = subprocess.Popen(command, start_new_session=True)
            try:
                while not (address.exists() and address.read_text()):
                    assert head.poll() is None
                    time.sleep(0.2)
                assert address.read_text().startswith("127.0.0.1:")
                os.environ["RAY_ADDRESS"] = address.read_text()
                yield
            finally:
                stop(head)


if __name__ == "__main__":
    import ray

    with applied(NO_DASHBOARD):
        sizes = dict(num_cpus=2, num_gpus=int(sys.argv[2]), object_store_memory=2**28)
        started = ray.init(address="local", include_dashboard=False, **sizes)
    Path(sys.argv[1]).write_text(started.address_info["gcs_address"])
    signal.pause()
