"""A throw-away host package on disk, and engines that are reverted after the test."""

import importlib
import os
import subprocess
import sys
import textwrap

from patchkit import Engine, Patch, PatchSet


def patch(id, target, change, **fields):
    return Patch(id=id, target=target, change=change, why="For a test.", **fields)


def tag(label):
    """A hook whose mark on the result shows that it ran, and in which order."""

    def hook(original, *args, **kwargs):
        return f"{label}({original(*args, **kwargs)})"

    return hook


class ToyHost:
    """Writes modules under a folder on ``sys.path``. ``toy`` is the host, ``plug`` the plugin."""

    def __init__(self, root):
        self.root = root
        self._engines = []
        root.mkdir(exist_ok=True)
        sys.path.insert(0, str(root))

    def write(self, module, source=""):
        *packages, name = module.split(".")
        folder = self.root
        for package in packages:
            folder /= package
            folder.mkdir(exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def load(self, module, source=None):
        if source is not None:
            self.write(module, source)
        return importlib.import_module(module)

    def engine(self, *patches, version="1.0", name="demo", **fields):
        patch_set = PatchSet(name=name, host="toy", patches=patches, **fields)
        self._engines.append(Engine(patch_set, host_version=version))
        return self._engines[-1]

    def apply(self, *patches, **options):
        engine = self.engine(*patches, **options)
        engine.apply()
        return engine

    def environment(self, **variables):
        return {**os.environ, "PYTHONPATH": str(self.root), **variables}

    def run(self, source, **variables):
        """Run a script in a fresh interpreter, and return its output."""
        self.write("script", source)
        command = [sys.executable, str(self.root / "script.py")]
        result = subprocess.run(
            command, env=self.environment(**variables), capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result

    def close(self):
        for engine in reversed(self._engines):
            engine.revert()
        sys.path.remove(str(self.root))
        ours = {path.stem for path in self.root.iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
            del sys.modules[name]
