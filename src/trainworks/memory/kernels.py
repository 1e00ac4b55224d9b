"""What real kernels hold that fake CPU tensors don't show. No figure here is fitted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from trainworks.config.plan import Plan
from trainworks.model import attention
from trainworks.model.blockwise import workspace


def _attention_tile(query: Tensor, key: Tensor) -> tuple[int, int]:
    """The block of scores that each thread of the CPU's flash kernel works on."""
    length = query.shape[2]
    rows = 256 if length >= 768 else 64 if length >= 192 else 32
    return min(rows, length), min(512, key.shape[2])


def _attention(query: Tensor, key: Tensor, *_: Any) -> int:
    rows, columns = _attention_tile(query, key)
    return 4 * torch.get_num_threads() * rows * (columns + 2 + query.shape[3])


def _attention_backward(grad: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    rows, columns = _attention_tile(query, key)
    return 4 * torch.get_num_threads() * 2 * rows * columns


# gloo gathers into a buffer of its own, and scatters by summing a copy of the whole input.
_CPU_SCRATCH: dict[str, Callable[..., int]] = {
    "c10d::_allgather_base_": lambda output, *_: output.nbytes,
    "c10d::allgather_": lambda outputs, *_: sum(part.nbytes for part in outputs[0]),
    "c10d::_reduce_scatter_base_": lambda output, whole, *_: whole.nbytes,
    "_c10d_functional::all_gather_into_tensor": lambda part, ranks, *_: part.nbytes * ranks,
    "_c10d_functional::reduce_scatter_tensor": lambda whole, *_: whole.nbytes,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "trainworks::attention": lambda *args: workspace(*args, backward=False),
    "trainworks::attention_backward": lambda _, *args: workspace(*args, backward=True),
}
_PROMOTING = {f"aten::{op}{how}.Tensor" for op in ("add", "sub", "mul", "div") for how in ("", "_")}


def scratch(operation: Any, args: Sequence[Any], result: Any, *, on_cpu: bool) -> int:
    """The bytes that an operation takes while it runs, besides its results."""
    name = operation.name()
    if name == "aten::cumsum" and args[0].dtype != result.dtype:
        return result.nbytes
    if name == "aten::_softmax_backward_data" and not args[0].is_contiguous():
        return args[0].nbytes
    if on_cpu and name in _CPU_SCRATCH:
        return _CPU_SCRATCH[name](*args)
    if on_cpu and name in _PROMOTING:  # a GPU converts each element as it reads it
        others = (x for x in args if isinstance(x, Tensor) and x.dtype != result.dtype)
        return sum(other.numel() * result.itemsize for other in others)
    return 0


def uses_flash(plan: Plan) -> bool:
    return plan.device == "cuda" and plan.precision != "fp32" and plan.operators == "fast"


class _FusedNorm(torch.autograd.Function):
    """CUDA's RMS norm keeps its input and a scale for each row. torch's for a CPU keeps more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(weight)


@contextmanager
def kernels_of(plan: Plan) -> Iterator[None]:
    """Have the model take the paths that it takes on the plan's device.

    A GPU is taken to be Ampere or later, with torch's own flash kernel, which keeps more than
    flash-attn's does.
    """
    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = []
    if plan.device == "cuda":
        stand_ins.append((F, "rms_norm", lambda x, _, weight, eps: _FusedNorm.apply(x, weight)))
    if uses_flash(plan):
        stand_ins += [
            (attention, "attention_backend", lambda _, __, cap, fast: "plain" if cap else "flash"),
            (attention, "_checked_flash_kernel", lambda _: attention._torch_flash),
        ]
    elif plan.device == "cuda":
        stand_ins.append((attention, "attention_backend", lambda *_: "sdpa"))
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        yield
