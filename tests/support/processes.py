"""Fresh interpreters, for what depends on the order of imports or on the environment."""

import json
import os
import subprocess
import sys


def python(*arguments, cwd=None, executable=sys.executable, **environment):
    return subprocess.run(
        [executable, *arguments],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )


def result(process):
    """The JSON that a script printed after the word RESULT, among vLLM's log lines."""
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-6000:]
    (line,) = [line for line in process.stdout.splitlines() if line.startswith("RESULT ")]
    return json.loads(line.removeprefix("RESULT "))
