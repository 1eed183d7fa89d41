import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "scripts" / "catalogue.py"
DECLARATIONS = """
    from patchkit import Patch, PatchSet, Ref, Wrap

    PATCHES = PatchSet(name="demo", host="toy", patches=[
        Patch(id="a.b", target=("toy:f", "toy:g"), change=Wrap(Ref("plug:hook")), why="Speed.",
              versions=">=2", remove_when="It is fast."),
    ])
"""


def test_the_catalogue_follows_the_declarations(toy, tmp_path):
    page = tmp_path / "patches.md"

    def status(*options):
        command = [sys.executable, SCRIPT, "--set", "decl:PATCHES", "--page", page, *options]
        return subprocess.run(command, env=toy.environment(), capture_output=True).returncode

    toy.write("decl", DECLARATIONS)
    assert (status(), status("--check")) == (0, 0)
    assert "| [`a.b`](#ab) | Wrap | `>=2` | global |" in page.read_text()
    assert "- Target: `toy:f` or `toy:g`\n- Change: `Wrap(plug:hook)`" in page.read_text()
    toy.write("decl", DECLARATIONS.replace("Speed", "Accuracy"))
    assert status("--check") == 1
