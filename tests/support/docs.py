"""Follows a page of the manual as a reader would."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def follow(page, folder, replacements=None, **environment):
    """Saves each Python block under the name in its first line, and runs each command after a `$`.

    Their output must match the page, where ``...`` is anything. Returns their number.
    """
    for source in blocks(page, "python"):
        (folder / re.match(r"# (\S+\.py)\n", source)[1]).write_text(source)
    session = "".join(blocks(page, "console"))
    for old, new in (replacements or {}).items():
        session = session.replace(old, new)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | dict(PATH=path, COLUMNS="120") | environment
    steps = [step.partition("\n")[::2] for step in re.split(r"^\$ ", session, flags=re.M)[1:]]
    for command, expected in steps:
        done = subprocess.run(
            command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        is_as_shown = doctest.OutputChecker().check_output(expected, done.stdout, flags)
        assert is_as_shown, f"{command}\n{done.stdout}{done.stderr}"
    return len(steps)
