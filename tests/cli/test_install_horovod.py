import hashlib
import http.server
import io
import os
import sys
import tarfile
import threading
from functools import partial

import pytest

from dtrain.cli import horovod_recipe, install_horovod
from dtrain.cli.horovod_recipe import RELEASE, SHA256, HorovodRecipe
from dtrain.errors import ConfigError, Error

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    """A PATH of stand-in tools, an empty cache, no Horovod installed, and a pip that knows no index."""
    for name in list(os.environ):
        if name.startswith(("HOROVOD_", "PIP_")) or horovod_recipe.BUILD_VARIABLE.fullmatch(name):
            monkeypatch.delenv(name)
    folder = tmp_path / "bin"
    folder.mkdir()
    for name, script in {"c++": "echo 12.2", "cmake": "echo cmake version 4.1.0", "make": ""}.items():
        write_tool(folder / name, script)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(install_horovod, "_installed_version", {"pip": "25", "horovod": None}.get)
    return folder


def write_tool(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The folder from which pip's index, on loopback, serves Horovod."""
    folder = tmp_path / "index" / "horovod"
    folder.mkdir(parents=True)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.fixture
def pip_calls(tmp_path, monkeypatch):
    """A cached wheel, and a pip that only writes what it is asked to do into the returned file."""
    cache = tmp_path / "cache" / "dtrain" / "horovod" / HorovodRecipe().label
    cache.mkdir(parents=True)
    (cache / "horovod.whl").touch()
    write_tool(tmp_path / "pip", f'echo "$1" >> "{tmp_path}/calls"')
    monkeypatch.setattr(install_horovod, "PIP", [tmp_path / "pip"])
    return tmp_path / "calls"


@pytest.mark.medium
def test_an_archive_with_the_wrong_checksum_is_refused_before_it_runs(index, tmp_path):
    archive, ran = index / f"horovod-{RELEASE}.tar.gz", tmp_path / "ran"
    setup = f"open({str(ran)!r}, 'w')".encode()
    with tarfile.open(archive, "w:gz") as tar:
        member = tarfile.TarInfo(f"horovod-{RELEASE}/setup.py")
        member.size = len(setup)
        tar.addfile(member, io.BytesIO(setup))

    with pytest.raises(Error, match=SHA256) as raised:
        install_horovod.install()
    assert hashlib.sha256(archive.read_bytes()).hexdigest() in str(raised.value)
    assert not ran.exists()


def test_all_missing_tools_are_named_before_anything_is_fetched(tools, capsys):
    (tools / "c++").unlink()
    (tools / "cmake").unlink()
    with pytest.raises(ConfigError, match=r"(?s)compiler \(c\+\+\).*CMake") as raised:
        install_horovod.install()
    assert "apt install make" not in str(raised.value)
    assert "Fetching" not in capsys.readouterr().out


def test_an_old_cmake_is_refused_unless_another_is_named(tools, monkeypatch):
    write_tool(tools / "cmake", "echo cmake version 3.9.6")
    with pytest.raises(ConfigError, match=r"CMake 3\.13 or later"):
        horovod_recipe.require_tools()
    write_tool(tools / "cmake3", "echo cmake3 version 3.13.0")
    monkeypatch.setenv("HOROVOD_CMAKE", "cmake3")
    horovod_recipe.require_tools()


@pytest.mark.parametrize("copies", [0, 2])
def test_a_patch_must_fit_exactly_once(tmp_path, copies):
    recipe = HorovodRecipe()
    for file, old, _ in recipe.patches:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(old * (copies if file == "setup.py" else 1))
    with pytest.raises(Error, match=rf"setup\.py has .* {copies} times"):
        recipe.patch(tmp_path)
    assert (tmp_path / "CMakeLists.txt").read_text() == "set(CMAKE_CXX_STANDARD 20)"


def test_the_cache_key_follows_what_the_binary_depends_on(tools, tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    changes = [
        lambda: (tmp_path / "torch" / "version.py").write_text("__version__ = '2.13.0+cpu'"),
        lambda: (tmp_path / "torch" / "version.py").write_text("__version__ = '2.13.0+cu130'"),
        lambda: write_tool(tools / "c++", "echo 13.1"),
        lambda: write_tool(tools / "c++", '[ "$1" = --version ] && echo 13.1 || echo "#define __AVX__ 1"'),
        lambda: write_tool(tools / "mpicxx", "echo '#define OMPI_MAJOR_VERSION 4'"),
        lambda: write_tool(tools / "mpicxx", "echo '#define OMPI_MAJOR_VERSION 5'"),
        lambda: monkeypatch.setenv("HOROVOD_NCCL_HOME", "/opt/nccl"),
        lambda: monkeypatch.setenv("CXXFLAGS", "-g"),
        lambda: monkeypatch.setattr(horovod_recipe, "PATCHES", horovod_recipe.PATCHES[1:]),
    ]
    versions = set()
    for change in changes:
        change()
        versions.add(HorovodRecipe().version)
    assert len(versions) == len(changes)


def test_the_cache_key_ignores_run_time_variables(monkeypatch):
    before = HorovodRecipe().version
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "0.1")
    monkeypatch.setenv("MAKEFLAGS", "s")
    assert HorovodRecipe().version == before


@pytest.mark.parametrize(
    ("mpicxx", "variable", "expected"),
    [
        ("echo '#define MPI_VERSION 3'", "UNRELATED", "HOROVOD_WITH_MPI"),
        ("echo '#define MPI_VERSION 3'", "HOROVOD_WITHOUT_MPI", "HOROVOD_WITHOUT_MPI"),
        ("echo 'mpi.h: No such file'; exit 1", "UNRELATED", "HOROVOD_WITHOUT_MPI"),
        ("exit 1", "HOROVOD_WITH_MPI", "HOROVOD_WITH_MPI"),
    ],
)
def test_mpi_is_built_where_it_compiles_unless_told_otherwise(tools, monkeypatch, mpicxx, variable, expected):
    write_tool(tools / "mpicxx", mpicxx)
    monkeypatch.setenv(variable, "1")
    assert {"HOROVOD_WITH_MPI", "HOROVOD_WITHOUT_MPI"} & HorovodRecipe().environment().keys() == {expected}


def test_gpu_variables_reach_the_build_and_leave_cuda_on(monkeypatch):
    assert horovod_recipe.CPU_ONLY in HorovodRecipe().patches
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    assert horovod_recipe.CPU_ONLY not in HorovodRecipe().patches
    assert HorovodRecipe().environment()["HOROVOD_GPU_OPERATIONS"] == "NCCL"


def test_a_fitting_build_is_left_alone(pip_calls, monkeypatch):
    monkeypatch.setattr(install_horovod, "_installed_version", {"pip": "25", "horovod": HorovodRecipe().version}.get)
    install_horovod.install()
    assert not pip_calls.exists()


def test_a_cached_wheel_replaces_a_build_that_does_not_fit(pip_calls, monkeypatch):
    monkeypatch.setattr(install_horovod, "_installed_version", {"pip": "25", "horovod": RELEASE}.get)
    monkeypatch.setattr(install_horovod, "check", lambda recipe: None)
    install_horovod.install()
    assert pip_calls.read_text().split() == ["install"]


@pytest.mark.medium
def test_a_build_that_fails_its_check_is_uninstalled(pip_calls, tools, monkeypatch):
    write_tool(tools / "python", "echo undefined symbol; exit 1")
    monkeypatch.setattr(sys, "executable", str(tools / "python"))
    with pytest.raises(Error, match=r"(?s)over Gloo.*undefined symbol"):
        install_horovod.install()
    assert pip_calls.read_text().split() == ["install", "uninstall"]


def test_a_build_for_gpus_names_what_it_lacks_of_cuda_and_nccl(tools, tmp_path, monkeypatch):
    write_tool(tools / "c++", 'case "$*" in --version|*nccl/include*) echo 12.2;; esac')
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    (tmp_path / "nccl/lib").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"(?s)nvcc.*nccl\.h.*libnccl_static\.a or libnccl\.so"):
        install_horovod.install()

    write_tool(tools / "nvcc", "")
    (tmp_path / "nccl/lib/libnccl.so").touch()
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path / "nccl"))
    horovod_recipe.require_tools()
    monkeypatch.setenv("HOROVOD_NCCL_LINK", "STATIC")
    with pytest.raises(ConfigError, match=r"lacks:\n  NCCL's library \(libnccl_static\.a\)"):
        horovod_recipe.require_tools()
