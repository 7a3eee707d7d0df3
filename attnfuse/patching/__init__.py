"""Opt-in patching: only the modules that hold attention are compiled, in place."""

from typing import Any, TypeVar

from torch import nn

from attnfuse.patching.forward import ATTRIBUTE, Forward
from attnfuse.patching.frames import Settings
from attnfuse.patching.record import Patch, is_compiled
from attnfuse.rewriter.options import parse

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, **options: Any) -> Model:
    """Compiles the modules of `model` that hold attention, in place, and returns `model`.

    The next call runs as it did before, and shows which modules compute attention. From the call after it, the
    smallest module around each attention that does not return the probabilities runs compiled. In Llama that is each
    `self_attn` under `"sdpa"`, and each decoder layer under `"eager"`. In Bloom it is the whole base model. An
    `nn.TransformerEncoderLayer` is patched whole, because its fast path does not call its `self_attn`. A module that
    first runs on a later call is looked at then. If nothing can be patched or fused, a warning says why.

    `options` are the backend's, and their globs are paths in the whole model. Patching again with the same options
    keeps what is compiled, and looks at the other modules once more. Other options replace the earlier ones.

    Until `unpatch`, `model.attnfuse_patch` prints what was patched, and with which kernels. Its `modules` are the
    paths of the patched modules, and its `sites` are the sites of every graph that has been compiled so far.

    **When a call stays uncompiled.** Nothing is compiled until an uncompiled call of about the same size has shown that
    its attention could gain more than entering compiled code costs. Without gradients, a call in which the GPU is
    predicted to wait for the host gains nothing. A verdict against compiling holds for 256 calls, and then for twice
    as many each time, up to 2,048. A call that may have over 2^24 scores is compiled at once, since it might not fit
    otherwise. Everything is compiled inside a checkpoint, and if you set `kernel`, `then` or `deterministic`.

    **What keeps working.** The module's class and its other instances do not change.

    | With | What happens |
    | - | - |
    | `state_dict`, `save_pretrained`, `.to()` | They work as before |
    | Hooks | They run, even if they are added later |
    | A hook on all modules, or from `register_backward_hook` | The original module runs, uncompiled |
    | `deepcopy`, `torch.save` | The copy is patched, with its own weights. Loading needs this release or a later one |
    | `copy.copy`, `nn.DataParallel` | The copy runs its own weights, unpatched. The original stays as it is |
    | `DistributedDataParallel` | The modules run compiled |
    | `functional_call`, parametrizations, replaced weights or children | They take effect |
    | A `forward` that accelerate or peft has set | It is compiled with the module, and `unpatch` puts it back |
    | Activation checkpointing | Each call is recomputed in the way that it first ran |
    | `generate` with a static cache | Its decode step is compiled by our backend, in the place of Inductor |
    | `torch.compile`, `torch.export`, `torch.func`, forward AD, `FlopCounterMode` | They see the original modules |

    **Gradients.** `retain_graph=True` works. A tensor that a hook, a cache or the module keeps gets its gradient. For
    that, its graph runs operator by operator in training, with the attention still fused. So pass `use_cache=False` to
    a transformers model in training, and Inductor compiles the rest too.

    Under `create_graph=True` or `is_grads_batched=True`, the backward runs the module's original operators again and
    differentiates those. That cannot be exact if the module:

    - draws random numbers, or writes to an input or a buffer;
    - has a weight, a buffer, a mask or a saved input that is written to before the backward;
    - keeps a tensor, returns several views of one tensor that it has computed, or is fused under `then="eager"`;
    - holds an `autograd.Function`, a checkpoint, or another operator that takes a function, such as `torch.cond`;
    - has over 1 MiB of inputs that its backward does not save, as under autocast or in a checkpoint.

    That backward then raises, and names the cause. From then on the original modules run wherever gradients are on,
    so the step can be run again. To avoid the error, `unpatch` the model or `exclude` the module.
    """
    _check(model)
    parse(options)
    if is_compiled(model):
        raise TypeError("attnfuse: model is compiled already; patch the original, or compile with backend='attnfuse'")
    record = vars(model).get(ATTRIBUTE)
    if record is None or not record.serves(model, options):
        unpatch(model)
        record = vars(model)[ATTRIBUTE] = Patch(options)
    record.watch(model)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` on `model` and on every module inside it, and returns `model`.

    A model that is not patched stays as it is. So does the original of a shallow copy, with the modules they share.
    """
    _check(model)
    Patch.remove(model)
    return model


def restore(kind: str, *args: Any) -> Any:
    """Makes an empty part of a pickled patch. The pickle then gives it its state, in Python's own types."""
    return Settings(*args) if kind == "settings" else object.__new__({"forward": Forward, "patch": Patch}[kind])


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        advice = "; pass the module inside it, such as a pipeline's unet" if hasattr(model, "components") else ""
        raise TypeError(f"attnfuse: model must be a torch.nn.Module, not {type(model).__name__}{advice}")
