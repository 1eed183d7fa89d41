"""``patchkit audit`` and ``patchkit scan``, run on vllm-fl itself."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import vllm

import vllm_fl
from support import models
from support.processes import python

pytestmark = pytest.mark.vllm


def misspell(path):
    """Spoils the first field that the file reads from a ``vllm_config``, and gives its line."""
    lines = path.read_text().splitlines(keepends=True)
    for node in ast.walk(ast.parse("".join(lines))):
        match node:
            case ast.Attribute(value=ast.Name(id="vllm_config"), ctx=ast.Load()):
                line, end = lines[node.end_lineno - 1], node.end_col_offset
                lines[node.end_lineno - 1] = f"{line[:end]}x{line[end:]}"
                path.write_text("".join(lines))
                return node.lineno
    return None


@pytest.mark.releases(">=0.35")
def test_a_misspelt_field_is_found_in_every_file(tmp_path):
    copy = shutil.copytree(Path(vllm_fl.__file__).parent, tmp_path / "vllm_fl")
    planted = {(p.name, line) for p in copy.rglob("*.py") if (line := misspell(p))}
    against = f"{Path(vllm.__file__).parent}@{vllm.__version__}"
    audit = python(
        "-m", "patchkit", "audit", copy, "--host", "vllm", "--json", "--against", against
    )
    rows = json.loads(audit.stdout)["sites"]
    found = {(Path(row["file"]).name, row["line"], row["verdict"]) for row in rows}
    # The only caller of that function catches every error, and goes on.
    expected = {
        (f, line, "unknown" if f == "weight_transfer.py" else "broken") for f, line in planted
    }
    assert len(planted) >= 18 and found >= expected


START = """
import vllm

def main():
    llm = vllm.LLM("model", skip_tokenizer_init=True, max_model_len=64)
    llm.generate([dict(prompt_token_ids=[3, 4])])
    type(llm).planted = True
"""


@pytest.mark.engine
@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_an_engine_that_starts_and_serves_makes_no_undeclared_patch(tmp_path):
    models.tiny("qwen3-moe", tmp_path / "model")
    (tmp_path / "start.py").write_text(START)
    command = ("-m", "patchkit", "scan", "--host", "vllm", "--json", "start:main")
    scan = python(*command, cwd=tmp_path, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_FL_TRIAL="0")
    assert scan.stdout, scan.stderr
    changes = json.loads(scan.stdout)["changes"]
    assert [c["target"] for c in changes if not c["patch"]] == ["vllm.entrypoints.llm:LLM.planted"]
    assert {"moe.experts", "envs.variables", "core.step"} <= {c["patch"] for c in changes}
