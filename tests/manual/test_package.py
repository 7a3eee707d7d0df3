"""The wheel, and what it does once it is installed away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.manual.pages import ROOT

ROOMS = ("ir", "patterns", "cost_model", "kernels", "runtime", "rewriter")
ENVIRONMENT = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}

IMPORT = """
import sys, torch
attempts = []
torch.cuda._lazy_init = lambda: attempts.append("CUDA")  # so that a machine with no GPU sees them too
import torch.utils.flop_counter, sympy  # required, with whatever they load
before = {name.split(".")[0] for name in sys.modules}
import attnfuse
loaded = {name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert loaded <= {"attnfuse", "__mp_main__"}, loaded
assert not [name for name in sys.modules if name.startswith(("attnfuse.kernels", "torch._dynamo"))]
assert not attempts and not torch.cuda.is_initialized()
"""
INSTALLED = """
import importlib.metadata, sys
import attnfuse.kernels.portable.forward, kernels
(backend,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="attnfuse")
assert callable(backend.load()) and str(backend.dist.locate_file("")).startswith(sys.prefix)
ours = [module for name, module in sys.modules.items() if name.split(".")[0] == "attnfuse"]
assert all(place.startswith(sys.prefix) for module in ours for place in getattr(module, "__path__", []))
assert callable(kernels.get_kernel)
"""


def call(*command, cwd, env=ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def build(kind, source, out):
    """With the setuptools that is here, as a front end would download one."""
    call(sys.executable, "-Pc", f"from setuptools import build_meta; build_meta.build_{kind}({str(out)!r})", cwd=source)
    (built,) = out.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, without what earlier builds left there."""
    pytest.importorskip("setuptools", minversion="77")
    anywhere = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")

    def ignored(folder, names):
        """`attnfuse run` has a folder `site` of its own, which the wheel must hold."""
        return anywhere(folder, names) | ({"build", "dist", "site", "shared"} if Path(folder) == ROOT else set())

    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "attnfuse", symlinks=True, ignore=ignored)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build("wheel", source, tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_the_package_and_nothing_else(source, wheel):
    def sources(folder):
        return {path.relative_to(source).as_posix() for path in (source / folder).rglob("*.py")}

    expected = sources("attnfuse") | {f"attnfuse/{name}" for room in ROOMS for name in sources(room)}
    expected |= {"attnfuse/py.typed", *(f"attnfuse/cost_model/measured/{gpu}.json" for gpu in ("h100", "h200"))}
    names = contents(wheel).keys()
    metadata = {name for name in names if name.split("/")[0].endswith(".dist-info")}
    assert names - metadata == expected
    assert "LICENSE" in {Path(name).name for name in metadata}


def test_an_sdist_builds_the_same_wheel(source, wheel, tmp_path):
    with tarfile.open(build("sdist", source, tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    ours, theirs = contents(wheel), contents(build("wheel", unpacked, tmp_path / "wheel"))
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name] and not name.endswith("RECORD")] == []


def test_the_wheel_runs_compare_beside_hugging_faces_kernels(wheel, tmp_path):
    pytest.importorskip("kernels", minversion="0.1")  # our folder of that name has no version
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # Lends torch and the rest. Python reads no .pth file in a folder that is added so, and so no editable install.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))

    call(python, "-c", INSTALLED, cwd=tmp_path)
    # The sizes of test_cli.py, so that whichever runs second finds Inductor's kernels cached.
    shown = call(home / "bin" / "attnfuse", "compare", "--tokens", "64", "--dtype", "fp32", cwd=tmp_path)
    assert "2 looked at, 2 matched" in shown
    (difference,) = (line.split()[-1] for line in shown.splitlines() if line.startswith("attnfuse "))
    assert float(difference) < 1e-4


def test_importing_loads_nothing_optional_and_leaves_cuda_alone():
    call(sys.executable, "-c", IMPORT, cwd=ROOT)
