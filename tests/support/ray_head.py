"""A one-node Ray cluster that talks to loopback only. It lives until it is terminated."""

import signal
import sys
from pathlib import Path

import ray

from patchkit import Patch, Replace
from patchkit.testing import applied

NO_DASHBOARD = Patch(
    id="no-dashboard",
    target="ray._private.node:Node.start_api_server",
    change=Replace(lambda *args, **kwargs: None),
    why="That process probes cloud metadata addresses, even with usage statistics off.",
)

if __name__ == "__main__":
    with applied(NO_DASHBOARD):
        sizes = dict(num_cpus=1, num_gpus=2, object_store_memory=2**28)
        cluster = ray.init(address="local", include_dashboard=False, **sizes)
    Path(sys.argv[1]).write_text(cluster.address_info["gcs_address"])
    signal.pause()
