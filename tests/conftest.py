import gc
import importlib
import os
from collections import Counter

import pytest
import torch

from tests import crossed, interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.speed_up()
    interpreter.fuse_multiply_add()
    importlib.import_module("tests.simulator").install()  # only now may Triton be imported
    interpreter.launch_by_address()
os.environ["ATTNFUSE_PROFILES"] = os.devnull  # not the calibration of whoever runs the tests
os.environ["ATTNFUSE_TRIALS"] = "0"  # so that choices are the same in every run
os.environ["ATTNFUSE_QUIET"] = "1"  # so that what is printed does not depend on the machine's speed
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers fill the cores already
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # trust the CPU's flags, with no trial compilations
torch.set_num_threads(1)
gc.set_threshold(100_000, 10, 10)  # tracing makes objects so fast that collecting takes a tenth of the time
_scenarios = Counter()  # of the random ones, by door and outcome


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, help="random programs for each property test")
    parser.addoption("--first-seed", type=int, default=0, help="that of the first random program")
    parser.addoption("--thorough", action="store_true", help="all tests marked `crossed` or `repeat`, as on a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    before = torch.get_rng_state()
    report = yield
    if report.passed and not torch.equal(before, torch.get_rng_state()):
        report.outcome, report.longrepr = "failed", "it draws unseeded numbers on import; use tests.support.fixed"
    return report


@pytest.hookimpl(trylast=True)  # after -k
def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--thorough") or torch.cuda.is_available()):
        spare = crossed.spare(items) | {item for item in items if item.get_closest_marker("repeat")}
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]
    gc.freeze()  # so that later collections pass over all that is imported


def pytest_runtest_logreport(report):
    if report.when == "call":
        _scenarios.update(tuple(value) for name, value in report.user_properties if name == "scenario")


def _too_few_are_fused():
    """The other doors are our own functions, and leave nothing alone."""
    compiled = Counter({key: n for key, n in _scenarios.items() if key[0] in ("backend", "patch")})
    return compiled.total() >= 10 and 2 * (compiled["backend", "fused"] + compiled["patch", "fused"]) < compiled.total()


def pytest_terminal_summary(terminalreporter):
    for (door, outcome), count in sorted(_scenarios.items()):
        terminalreporter.line(f"{count:5} scenarios through {door}: {outcome}")
    if _too_few_are_fused():
        terminalreporter.line("FAILED: under half of the scenarios through the backend and patch were fused", red=True)


def pytest_sessionfinish(session):
    gc.unfreeze()  # or IREE reports leaks at exit
    if _too_few_are_fused() and not hasattr(session.config, "workerinput"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
