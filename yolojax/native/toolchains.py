"""The compiler and flags of each backend."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Bit-exact results need IEEE arithmetic: no contraction of a·b + c, no flushing, no approximate division.
_IEEE = "-ffp-contract=off"
_LIBRARY = ("-fPIC", "-fvisibility=hidden")


class Toolchain(NamedTuple):
    compiler: str
    # What to do when the compiler is missing.
    remedy: str
    # Whatever decides the compiled code. They are part of the cache's key.
    flags: tuple[str, ...]
    # Where the vendor's headers and libraries are, and which to link.
    linking: tuple[str, ...] = ()


def _host() -> Toolchain:
    # `fmaf` gives the same bits without the instruction, but as a slow call.
    cpuinfo = Path("/proc/cpuinfo")
    has_fma = cpuinfo.exists() and "fma" in cpuinfo.read_text().split()
    flags = (*_LIBRARY, _IEEE, "-fno-trapping-math", *["-mfma"] * has_fma, "-x", "c++")
    return Toolchain(os.environ.get("CXX") or "g++", "Install it, or name another in CXX.", flags)


def _cuda() -> Toolchain:
    flags = ("--fmad=false", f"-Xcompiler={','.join(_LIBRARY)}", *_gpu_architectures(), "-x", "cu")
    return Toolchain("nvcc", "Install the CUDA toolkit, and put its bin folder on PATH.", flags)


def _gpu_architectures() -> list[str]:
    """Machine code for this machine's GPUs. With none, nvcc writes PTX, which a driver compiles."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    versions = subprocess.run(query, capture_output=True, text=True).stdout.replace(".", "").split("\n")
    return [
        f"-gencode=arch=compute_{each},code=sm_{each}" for each in sorted(set(versions)) if each.isdigit()
    ]


def _ascend() -> Toolchain:
    cann = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/cann"))
    chip = ("--npu-arch=dav-3510", "--enable-simt", "-DSIMT_ASCEND")
    precision = (_IEEE, "--cce-ftz=false", "--cce-prec-div=true", "--cce-prec-sqrt=true")
    linking = (f"-I{cann / 'include'}", f"-L{cann / 'lib64'}", f"-Wl,-rpath,{cann / 'lib64'}", "-lacl_rt")
    remedy = "Install CANN 9.1 or later, and source its set_env.sh."
    return Toolchain("bisheng", remedy, (*_LIBRARY, *chip, *precision), linking)


_TOOLCHAINS: dict[str, Callable[[], Toolchain]] = {"host": _host, "cuda": _cuda, "ascend": _ascend}
BACKENDS = ("jax", *_TOOLCHAINS)


def toolchain_of(backend: Any) -> Toolchain:
    if backend == "jax":
        raise ValueError(f"backend is 'jax', which has no kernels: choose {' or '.join(_TOOLCHAINS)}.")
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be one of {', '.join(map(repr, BACKENDS))}.")
    return _TOOLCHAINS[backend]()
