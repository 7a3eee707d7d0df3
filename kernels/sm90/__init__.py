"""Hopper's kernels, in Gluon. Only `sums.py` and `trust.py` may be loaded for a plan that does not ask for them.

The kernels share their bounds, walks, masks, programs, dropout and softmax arithmetic with the portable ones, so those
functions must use nothing that needs a layout in Gluon, such as `tl.arange` or `tl.zeros`.

These known techniques are left out, because they did not pay on an H100:

    Warpgroups that take turns at the matrix units        no gain, forward or backward, in 16 bits or 8
    A polynomial for some of the exponentials             no gain, even for heads of 64
    q, k or v held in registers                           at most 5% faster, and Triton 3.6 miscompiles it
    Evaluating a mask of data beside the first product    1 to 18% slower
    Adding to dq from registers                           the warps stall for a quarter of each step
    Several KV heads at once in the backward              up to 12% slower, as their rows overflow L2
"""
