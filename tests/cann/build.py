"""Compiles the stand-in for this interpreter's torch and torch_npu: python -m cann.build FOLDER

It exports the names that the wheel mentions, because torch_npu takes another path where one is
missing. Those that compute lead to ``bridge``, and the rest do nothing unless ``runtime.cpp`` has
them. Of a kernel's later revisions it exports only those that it has, as an older CANN would.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from cann import bridge

_SOURCE = Path(__file__).with_name("runtime.cpp")
_PACKAGES = Path(sysconfig.get_path("platlib"))
_ALIASES = (
    "acl_op_compiler acl_tdt_channel ascend_hal ascend_ml atb ge_runner graph hccl nnopbase opapi"
)

_NAME = re.compile(
    rb"(?<=\0)(?:acl[A-Za-z]|Hccl|rt[A-Z]|Aml|Msprof|_ZNK?(?:2ge|3atb\d+(?:Cre|Des)))\w+"
)
_REVISION = re.compile(r"aclnn\w+V\d|aclnnNpuFormatCast")
_COMPUTES = re.compile(r"aclnn\w+GetWorkspaceSize|Hccl(All|Batch|Broadcast|Reduce|Recv|Sc|Send).*")
_PRELUDE = """
struct Stack { long words[58]; };
long enter(const char*, long*, double*, struct Stack*);
#define IDLE(NAME) __attribute__((weak)) long NAME() { return 0; }
#define LEADS(NAME) long NAME(long a, long b, long c, long d, long e, long f, double s, double t, \\
    double u, double v, double w, double x, double y, double z, struct Stack rest) { \\
    return enter(#NAME, (long[]){a, b, c, d, e, f}, (double[]){s, t, u, v, w, x, y, z}, &rest); }
"""


def _names():
    wheel = [*_PACKAGES.glob("torch_npu/lib/*.so"), *_PACKAGES.glob("torch_npu/_C*.so")]
    found = {name.decode() for path in wheel for name in _NAME.findall(path.read_bytes())}
    found = {name for name in found if not _REVISION.match(name)} | set(bridge.CALLS)
    kernels = {name.removesuffix("GetWorkspaceSize") for name in found if name[:5] == "aclnn"}
    return found | kernels | {f"{name}GetWorkspaceSize" for name in kernels}


def build(folder):
    libraries = folder / "lib64"
    for part in ("lib64", "compiler", "opp", "runtime"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    lines = [
        f"{'LEADS' if name in bridge.CALLS or _COMPUTES.fullmatch(name) else 'IDLE'}({name})"
        for name in sorted(_names())
    ]
    (libraries / "names.c").write_text(_PRELUDE + "\n".join(lines))
    include = [sysconfig.get_path("include"), f"{sys.prefix}/include"]
    commands = [
        ["cc", "-fPIC", "-c", "names.c"],
        [
            *("c++", "-std=c++20", "-shared", "-fPIC", "-o", "libascendcl.so", _SOURCE, "names.o"),
            *(f"-I{path}" for path in include),
            *(f"-L{sys.prefix}/lib", f"-Wl,-rpath,{sys.prefix}/lib", "-ltorch_cpu", "-lc10"),
        ],
    ]
    for command in commands:
        subprocess.run(command, cwd=libraries, check=True)
    for alias in _ALIASES.split():
        (libraries / f"lib{alias}.so").unlink(missing_ok=True)
        (libraries / f"lib{alias}.so").symlink_to("libascendcl.so")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
