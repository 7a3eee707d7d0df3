"""`pytest tests/patterns/test_random_programs.py --programs 5000` is the long mode."""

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
    got, report = run_once(fn, ours, {}, {"kernel": kernel})  # an internal error warns, which fails the test
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=3e-5, equal_nan=True)
    if program.must_fuse:
        (site,) = report.sites
        excuses = ("hides every key", "SDPA cannot") if kernel == "sdpa" else ("hides every key",)
        assert site.kernel == kernel or any(excuse in site.reason for excuse in excuses), site.reason
