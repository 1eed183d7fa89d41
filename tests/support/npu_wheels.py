"""What a published torch-npu wheel offers, read without running it. Kept in the user's cache."""

import ast
import io
import json
import re
import zipfile

from packaging.version import Version

from patchkit._static.sources.client import Client
from patchkit._static.sources.configuration import read_settings
from patchkit._static.sources.index import links_at, local_path, wheels_by_version
from patchkit._static.storage import cache_folder, written_atomically

# The libraries hold each schema as the string that they register it with.
_SCHEMA = re.compile(rb"(?<=\0)(\w+)\([ -~]*\) -> [ -~]+(?=\0)")
_TYPES = {"Tensor": "Tensor", "int64_t": "int", "double": "float", "bool": "bool"}
_LIBRARIES = {"npu": "libtorch_npu.so", "atb": "libop_plugin_atb.so"}


def published(version):
    """``schemas`` by operator, and the parameters of the ``functions`` of ``torch.npu``."""
    path = cache_folder() / "torch-npu" / f"{version}.json"
    if not path.exists():
        with zipfile.ZipFile(io.BytesIO(_download(version))) as wheel:
            found = dict(schemas=_declared(wheel) | _schemas(wheel), functions=_functions(wheel))
        with written_atomically(path) as file:
            file.write(json.dumps(found).encode())
    return json.loads(path.read_text())


def _download(version):
    settings = read_settings()
    client = Client(settings.certificate)
    for page in [*(f"{index}/torch-npu/" for index in settings.indexes), *settings.find_links]:
        if link := wheels_by_version(links_at(page, client), "torch-npu").get(Version(version)):
            if path := local_path(link.url):
                return path.read_bytes()
            with client.get(link.url) as response:
                return response.read()
    raise LookupError(f"no configured index has torch-npu {version}")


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


def _functions(wheel):
    found = {}
    for name in wheel.namelist():
        if re.fullmatch(r"torch_npu/npu/\w+\.py", name):
            found |= signatures(wheel.read(name))
    return found


def signatures(source):
    """The parameters of a module's functions, and of its classes' constructors."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = [argument.arg for argument in node.args.args]
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if getattr(method, "name", None) == "__new__":
                found[node.name] = [argument.arg for argument in method.args.args]
    return found
