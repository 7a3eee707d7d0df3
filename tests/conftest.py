import os

import pytest
import torch

from tests import interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.speed_up()
os.environ["ATTNFUSE_PROFILES"] = os.devnull  # not the calibration of whoever runs the tests
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=120, help="random programs for the property test")


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
