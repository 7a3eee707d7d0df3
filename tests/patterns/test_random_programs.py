"""`pytest tests/patterns/test_random_programs.py --programs 5000` is the long mode."""

import pytest
import torch

from attnfuse.api import run_once
from tests.patterns.programs import write
from tests.support import GPU


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--programs")))


def test_program(seed):
    program = write(seed)
    print(program.source, [tuple(x.shape) for x in program.inputs])
    kernel = ("reference", "sdpa", "reference" if GPU else "flash", "reference" if GPU else "split_kv")[seed % 4]
    fn, ours, theirs = program.function(), *([x.clone() for x in program.inputs] for _ in range(2))
    want = fn(*theirs)
    got, report = run_once(fn, ours, {}, {"kernel": kernel, "strict": program.must_fuse})
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=3e-5, equal_nan=True)
    if program.must_fuse:
        (site,) = report.sites
        assert site.matched
        assert site.kernel == kernel or (kernel == "sdpa" and "SDPA cannot" in site.reason), site.reason
    if not program.must_fuse and any("internal error" in site.reason for site in report.sites):
        pytest.fail(str(report))
