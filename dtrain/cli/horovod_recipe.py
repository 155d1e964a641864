"""What a Horovod build is made of: the release, its patches, the tools and the build variables.

Horovod's last release is older than current PyTorch and does not compile against it as it is.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

from dtrain.errors import ConfigError, Error

RELEASE = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# Horovod has many HOROVOD_* variables that matter only at run time. These are the ones that shape the binary.
BUILD_VARIABLE = re.compile(
    r"HOROVOD_((WITH|WITHOUT|GPU|NCCL|CUDA|ROCM|BUILD|ALLOW)(_\w+)?|CPU_OPERATIONS|DEBUG)"
    r"|CCL_ROOT|CC|CXX|CFLAGS|CXXFLAGS|LDFLAGS|MPI_HOME"
)


class Patch(NamedTuple):
    """Replace `old`, which must occur in `file` exactly once, with `new`."""

    file: str
    old: str
    new: str


PATCHES = [
    # torch's headers need C++20, and the library links only if Gloo is compiled the same way.
    Patch("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    Patch("horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    # Debug information doubles the build time.
    Patch("setup.py", "'RelWithDebInfo'", "'Release'"),
    # Without this, --network-interface is ignored and a host whose name resolves to loopback is unreachable.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "  }\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "  }\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
]
# A CUDA wheel of torch and any nvcc would switch CUDA on, which fails unless the whole toolkit is there.
CPU_ONLY = Patch(
    "cmake/Modules/FindPytorch.cmake", 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)', "set(Pytorch_CUDA FALSE)"
)


class _Requirement(NamedTuple):
    """Something that the build needs from this machine."""

    found: object  # true if the machine has it
    description: str  # with how to get it


class HorovodRecipe:
    """The build that fits this interpreter, its torch, this machine and the user's build variables.

    Two recipes with the same `version` give interchangeable wheels.
    """

    def __init__(self) -> None:
        self.variables = {name: value for name, value in os.environ.items() if BUILD_VARIABLE.fullmatch(name)}
        self.gpu = any(name.startswith("HOROVOD_GPU") for name in self.variables)
        self.patches = PATCHES if self.gpu else [*PATCHES, CPU_ONLY]
        self.gloo = self.variables.get("HOROVOD_WITHOUT_GLOO") != "1"
        # Some systems ship mpicxx without MPI's headers, so finding the program is not enough.
        mpi_header = "" if self.variables.get("HOROVOD_WITHOUT_MPI") == "1" else _preprocess(["mpicxx"], "<mpi.h>")
        self.mpi = bool(mpi_header) or self.variables.get("HOROVOD_WITH_MPI") == "1"
        if not (self.gloo or self.mpi):
            raise ConfigError("HOROVOD_WITHOUT_GLOO=1 leaves Horovod with neither Gloo nor MPI. Unset it.")
        parts = {"PYTORCH": True, "TENSORFLOW": False, "MXNET": False, "GLOO": self.gloo, "MPI": self.mpi}
        for part, wanted in parts.items():
            self.variables[f"HOROVOD_WITH_{part}"] = "1" if wanted else ""
            self.variables[f"HOROVOD_WITHOUT_{part}"] = "" if wanted else "1"

        self.label = "dtrain" + self._digest(mpi_header)
        self.version = f"{RELEASE}+{self.label}"

    def _digest(self, mpi_header: str) -> str:
        """A digest of everything that shapes the binary."""
        mpi_build: object = ""
        if mpi_header:
            mpi_build = (shutil.which("mpicxx"), sorted(re.findall(r"#define \w*MPI\w*VERSION .*", mpi_header)))
        inputs = (
            SHA256,
            self.patches,
            sorted(self.variables.items()),
            _torch_build(),
            sysconfig.get_config_var("EXT_SUFFIX"),
            platform.machine(),
            platform.libc_ver(),
            _command_output([*_compiler(), "--version"]),
            # Horovod compiles for these instruction sets where the building machine has them.
            sorted(re.findall(r"__(?:AVX|F16C|FMA)__", _preprocess([*_compiler(), "-march=native"], "<cstddef>"))),
            mpi_build,
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]

    def __str__(self) -> str:
        parts = [name for name, built in [("Gloo", self.gloo), ("MPI", self.mpi)] if built]
        return f"Horovod {RELEASE} ({', '.join(parts)}, {'GPU' if self.gpu else 'CPU only'})"

    def environment(self) -> dict[str, str]:
        """All the environment variables to build with."""
        overrides = {
            "HOROVOD_LOCAL_VERSION": self.label,
            # CMake 4 refuses the bundled Gloo, which declares CMake 2.8, unless it is given this floor.
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
            "CMAKE_GENERATOR": "Unix Makefiles",
            "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
        }
        return {name: value for name, value in {**os.environ, **self.variables, **overrides}.items() if value}

    def patch(self, source: Path) -> None:
        """Patch the unpacked release in `source`."""
        for file, old, new in self.patches:
            path = source / file
            text = path.read_text(encoding="utf-8") if path.exists() else ""
            if text.count(old) != 1:
                raise Error(
                    f"A patch does not fit Horovod {RELEASE}: {file} has {old!r} {text.count(old)} times, not once. "
                    "This is a bug in dtrain; please report it."
                )
            path.write_text(text.replace(old, new), encoding="utf-8")


def require_tools() -> None:
    """Raise one error that names everything the build needs and this machine lacks."""
    cmake = os.environ.get("HOROVOD_CMAKE", "cmake")
    match = re.search(r"version (\d+)\.(\d+)", _command_output([cmake, "--version"]))
    cmake_version = (int(match[1]), int(match[2])) if match else (0, 0)
    compiler_version = _command_output([*_compiler(), "--version"])
    python_header = Path(sysconfig.get_path("include"), "Python.h")
    requirements = [
        _Requirement(compiler_version, f"a C++20 compiler ({_compiler()[0]}): apt install g++, or set CXX"),
        _Requirement(
            cmake_version >= (3, 13), f"CMake 3.13 or later ({cmake}): pip install cmake, or set HOROVOD_CMAKE"
        ),
        _Requirement(shutil.which("make"), "make: apt install make"),
        _Requirement(python_header.exists(), "Python's headers: apt install python3-dev"),
        *_cuda_requirements(),
    ]
    if missing := [f"\n  {description}" for found, description in requirements if not found]:
        raise ConfigError(f"Horovod is built from source, and this machine lacks:{''.join(missing)}")


def _cuda_requirements() -> list[_Requirement]:
    """What a build for NVIDIA's GPUs needs, if one is asked for. It looks where Horovod's CMake files do."""
    env = os.environ
    gpu_options = [value for name, value in env.items() if name.startswith("HOROVOD_GPU") and value]
    if not gpu_options or env.get("HOROVOD_GPU") == "ROCM":
        return []
    if home := env.get("HOROVOD_CUDA_HOME"):
        nvcc = shutil.which(f"{home}/bin/nvcc")
    else:
        nvcc = shutil.which(env.get("CUDACXX", "nvcc")) or shutil.which("/usr/local/cuda/bin/nvcc")
    requirements = [_Requirement(nvcc, "nvcc: install the CUDA toolkit, or set HOROVOD_CUDA_HOME")]
    if "NCCL" in gpu_options:
        requirements += _nccl_requirements(nvcc)
    return requirements


def _nccl_requirements(nvcc: str | None) -> list[_Requirement]:
    env = os.environ
    cuda_root = Path(nvcc).resolve().parents[1] if nvcc else None
    roots = [env.get("HOROVOD_NCCL_HOME"), cuda_root, *env.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)]

    def search_folders(variable: str, *subfolders: str) -> list[str]:
        explicit = [env[variable]] if env.get(variable) else []
        return explicit + [f"{root}/{subfolder}" for root in roots if root for subfolder in subfolders]

    include_flags = [f"-I{folder}" for folder in search_folders("HOROVOD_NCCL_INCLUDE", "include")]
    header = _preprocess([*_compiler(), *include_flags], "<nccl.h>")
    names_by_linkage = {"static": ["libnccl_static.a"], "shared": ["libnccl.so"]}
    names = names_by_linkage.get(env.get("HOROVOD_NCCL_LINK", "").lower(), ["libnccl_static.a", "libnccl.so"])
    # The compiler answers with the bare name if its own folders lack the file.
    paths = [_command_output([*_compiler(), f"-print-file-name={name}"]).strip() for name in names]
    paths += [f"{folder}/{name}" for folder in search_folders("HOROVOD_NCCL_LIB", "lib", "lib64") for name in names]
    fix = "apt install libnccl-dev, or set HOROVOD_NCCL_HOME"
    return [
        _Requirement(header, f"NCCL's header (nccl.h): {fix}"),
        _Requirement(any(Path(path).is_file() for path in paths), f"NCCL's library ({' or '.join(names)}): {fix}"),
    ]


def _torch_build() -> str:
    """torch's version, commit and CUDA version, read without the seconds that importing it takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ConfigError("Horovod is built against torch, which is not installed. Run: pip install torch")
    return Path(spec.origin).with_name("version.py").read_text()


def _compiler() -> list[str]:
    return os.environ.get("CXX", "").split() or ["c++"]


def _preprocess(compiler: list[str], header: str) -> str:
    """The macros that are defined after including `header`."""
    return _command_output([*compiler, "-E", "-dM", "-x", "c++", "-"], f"#include {header}\n")


def _command_output(command: list[str], stdin: str = "") -> str:
    """What `command` prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
