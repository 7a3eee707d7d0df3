"""Makes launches compile for a GPU that is not there, and print what each kernel uses."""

import json
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

from attnfuse.cost_model import profiles
from attnfuse.functional import caches, calls
from attnfuse.kernels.launch import Launch

SCALARS = 2  # loads of a sequence's length


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def _read(kernel, tool, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, flag, file.name], text=True, capture_output=True, check=True).stdout


def _usage(kernel):
    usage, ptx = _read(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage"), kernel.asm["ptx"]
    found = {"stack": int(re.search(r"STACK:(\d+)", usage)[1]), "tma": "cp.async.bulk" in ptx, "mma": "mma" in ptx}
    found |= {"asserts": "__assertfail" in ptx, "wgmma": "wgmma" in ptx}
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (\w+)", ptx)
    found["wide"] = ptx.count("ld.global.v4.b32") + sum(int(size, 0) == 16 for size in copies)
    found["narrow"] = len(re.findall(r"ld\.global\.(?:v\d\.)?b16|ld\.global\.v2", ptx))
    found["narrow"] += sum(int(size, 0) < 16 for size in copies) + max(ptx.count("ld.global.b32") - SCALARS, 0)
    if kernel.name.endswith("gluon"):  # each partition's code begins by setting its count of registers
        parts = re.sub("[QI]GMMA", "HGMMA", _read(kernel, triton.knobs.nvidia.nvdisasm, "-c")).split("USETMAXREG")
        consumers = "".join(part for part in parts if "HGMMA" in part)
        found |= {name: consumers.count(word) for name, word in _COUNTED.items()}
        loops = (part[part.index("HGMMA") : part.rindex("HGMMA")] for part in parts if "HGMMA" in part)
        found["spills"] = sum(loop.count("STL") for loop in loops)  # between products, and not once for a job
    return found


_COUNTED = {"products": "HGMMA", "waits": "WARPGROUP.DEPBAR"}


def pretend(capability, device, label, wanted=lambda name: True, optimised=lambda name: True):
    """`label` gives the name of the present case. Only the `wanted` kernels are compiled.

    ptxas takes a fraction of the time for those that are not `optimised`, whose registers then mean nothing.
    """

    def compile_only(self, args, stages):
        if not wanted(self.kernel.__name__):
            return
        triton.knobs.nvidia.disable_ptxas_opt = not optimised(self.kernel.__name__)
        kernel = self.kernel.warmup(*args, grid=self.grid, num_stages=stages, **self.options)
        if kernel.metadata.shared > device.shared_memory:
            raise triton.runtime.errors.OutOfResources(kernel.metadata.shared, device.shared_memory, "shared memory")
        print(json.dumps({"case": label(), "kernel": kernel.name, **_usage(kernel)}))

    triton.runtime.driver.set_active(Driver(capability))
    Launch._start = compile_only
    profiles.of = profiles.for_kernels = lambda _: device
    calls.uses_kernels = caches.uses_kernels = lambda _: True
