"""Results as JSON lines, each written at once, so that a run that is cut short keeps them."""

import json
from pathlib import Path


def append(path: Path | None, **row: object) -> None:
    if path is not None:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
