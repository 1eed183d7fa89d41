"""What a published torch-npu wheel offers, read without running it. Kept in the user's cache."""

import io
import json
import re
import zipfile

from patchkit._static.files.storage import cache_folder, written_atomically
from support import published

# The libraries hold each schema as the string that they register it with.
_SCHEMA = re.compile(rb"(?<=\0)(\w+)\([ -~]*\) -> [ -~]+(?=\0)")
_TYPES = {"Tensor": "Tensor", "int64_t": "int", "double": "float", "bool": "bool"}
_LIBRARIES = {"npu": "libtorch_npu.so", "atb": "libop_plugin_atb.so"}


def schemas(version):
    """By operator."""
    path = cache_folder() / "torch-npu" / f"schemas-{version}.json"
    if not path.exists():
        data = published.download("torch-npu", f"torch_npu-{version}-*.whl")
        with zipfile.ZipFile(io.BytesIO(data)) as wheel:
            found = _declared(wheel) | _schemas(wheel)
        with written_atomically(path) as file:
            file.write(json.dumps(found).encode())
    return json.loads(path.read_text())


def _schemas(wheel):
    return {
        match[1].decode(): f"{namespace}::{match[0].decode()}"
        for namespace, library in _LIBRARIES.items()
        for match in _SCHEMA.finditer(wheel.read(f"torch_npu/lib/{library}"))
    }


def _declared(wheel):
    """ATB schemas from their C++ declarations. In 2.14 the compiler has cut the strings up."""
    headers = [name for name in wheel.namelist() if name.endswith("/AtbOpsInterface.h")]
    text = "".join(wheel.read(name).decode() for name in headers)
    return {
        name: f"atb::{name}({', '.join(map(_parameter, parameters.split(',')))}) -> ()"
        for name, parameters in re.findall(r"void (\w+)\((.*)\);", text)
    }


def _parameter(declaration):
    kind, name = re.fullmatch(r"(.*?)(\w+)", declaration.strip()).groups()
    kind = next((ours for theirs, ours in _TYPES.items() if theirs in kind), "Any")
    return f"{kind}? {name}=None" if "optional" in declaration else f"{kind} {name}"
