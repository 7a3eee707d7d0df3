import gc
import importlib
import os

import pytest
import torch

from tests import crossed, interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.speed_up()
    importlib.import_module("tests.simulator").install()  # only now may Triton be imported
os.environ["ATTNFUSE_PROFILES"] = os.devnull  # not the calibration of whoever runs the tests
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=48, help="random programs for the property test")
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


def pytest_sessionfinish():
    gc.unfreeze()  # or IREE reports leaks at exit


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
