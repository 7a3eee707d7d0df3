"""`--programs N` is the long mode, and `--first-seed N` gives other programs. Each test is named after its seed."""

import torch

import attnfuse
from attnfuse.api import run_once
from tests.patterns.programs import write
from tests.patterns.trials import Trial
from tests.support import GPU, gradients


def pytest_generate_tests(metafunc):
    first, count = metafunc.config.getoption("--first-seed"), metafunc.config.getoption("--programs")
    seeds = range(first, first + (count or (20 if metafunc.function is test_scenario else 48)))
    if metafunc.function is test_gradients:
        seeds = [seed for seed in seeds[::3] if write(seed).must_fuse]
    metafunc.parametrize("seed", seeds)


def kernel_for(seed):
    return ("reference", "sdpa", "reference" if GPU else "flash", "reference" if GPU else "split_kv")[seed % 4]


def test_program(seed):
    program = write(seed)
    print(program.source, [tuple(x.shape) for x in program.inputs])
    kernel = kernel_for(seed)
    fn, ours, theirs = program.function(), *([x.clone() for x in program.inputs] for _ in range(2))
    want = fn(*theirs)
    got, report = run_once(fn, ours, {}, {"kernel": kernel})  # an internal error warns, which fails the test
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=3e-5, equal_nan=True)
    if program.must_fuse:
        (site,) = report.sites
        excuses = ("hides every key", "SDPA cannot") if kernel == "sdpa" else ("hides every key",)
        assert site.kernel == kernel or any(excuse in site.reason for excuse in excuses), site.reason


def test_gradients(seed):
    """A gradient may be finite where eager's is NaN."""
    program = write(seed)
    print(program.source, [tuple(x.shape) for x in program.inputs])
    fn = program.function()
    fused = torch.compile(fn, backend=attnfuse.backend(kernel=kernel_for(seed), then="aot_eager"))
    for got, want in zip(gradients(fused, program.inputs), gradients(fn, program.inputs), strict=True):
        largest = want.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
        torch.testing.assert_close(got[want.isfinite()], want[want.isfinite()], rtol=0, atol=5e-5 * largest)


def test_scenario(seed, record_property):
    """Each scenario is a random program.

    Eager PyTorch is the oracle. A write or an error is excused where plain `torch.compile` departs too, and where a
    function or the interface treats a write as flash-attn does. Where a write through `.data` changes what eager itself
    has saved, only the values are compared. The run fails if under half of the scenarios are fused.
    """
    trial = Trial(seed)
    record_property("scenario", (trial.scenario.door, trial.judge()))
