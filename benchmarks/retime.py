"""Times some of our kernels again, as `attnfuse calibrate` does, for this GPU's shipped profile."""

import argparse
import sys
import time
from pathlib import Path

import torch

from attnfuse.cost_model import families, profiles, stored
from attnfuse.cost_model.devices import Calibration
from attnfuse.tools import files
from attnfuse.tools.calibration import command, probes

_FAMILIES = [
    *(families.filed_as(name, family) for family in families.FAMILIES for name in ("flash", "split_kv", "backward")),
    "summary",
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retime", description=__doc__)
    parser.add_argument("families", nargs="+", choices=_FAMILIES, metavar="FAMILY", help=", ".join(_FAMILIES))
    parser.add_argument(
        "--uneven",
        nargs="+",
        default=[],
        choices=_FAMILIES,
        metavar="FAMILY",
        help="of these, only the ragged and paged calls",
    )
    parser.add_argument("--seconds", type=float, default=900, help="the time limit (default: 900)")
    parser.add_argument("--out", type=Path, help="the folder to write to (default: that of the shipped profiles)")
    args = parser.parse_args(arguments)
    end = time.time() + args.seconds
    shipped = {stored.read(path).facts.name: path for path in profiles.MEASURED.values()}
    if not torch.cuda.is_available() or torch.cuda.get_device_name(0) not in shipped:
        parser.error(f"it needs a GPU whose profile is shipped: {', '.join(shipped)}")
    old = stored.read(path := shipped[torch.cuda.get_device_name(0)])
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        path = args.out / path.name

    def is_due(job: probes.Job) -> bool:
        return job.runner in args.families or (job.runner in args.uneven and bool(job.probe.layout))

    batches = [list(filter(is_due, batch)) for batch in probes.batches()]
    timings, failures = command.time_all(list(filter(None, batches)), old.facts, end, None)
    for cause, count in failures.most_common():
        print(f"{count} failed with {cause}")
    for family in timings.keys() - args.families:
        timings[family] += [timing for timing in old.timings.get(family, ()) if not timing.problem.uneven]
    for family in (*args.families, *args.uneven):
        print(f"{family}: {len(timings.get(family, ()))} timings, where it had {len(old.timings.get(family, ()))}")
    files.write(command.readable(Calibration(old.facts, {**old.timings, **timings})), path)
    print(f"Wrote {path}")
    return int(bool(failures) or not timings.keys() >= {*args.families, *args.uneven})


if __name__ == "__main__":
    sys.exit(main())
