"""How an operator is defined, and how it checks its tensors.

One function is both an operator and its fake kernel, so the two cannot disagree on a shape or an
error. It checks what only Python can see; the library checks sizes, limits and indices.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lockstep.ops.library import Kernels, Tracer

FLOATS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
INTEGERS = (torch.int32, torch.int64)

Function = TypeVar("Function", bound=Callable[..., Any])


def operator(*mutates: str) -> Callable[[Function], Function]:
    """Registers function(kernels, ...) as torch.ops.lockstep.NAME(...)."""

    def register(function: Function) -> Function:
        name, signature = function.__name__, inspect.signature(function)
        public = signature.replace(parameters=list(signature.parameters.values())[1:])

        def bound_to(kernels: Tracer) -> Any:
            def kernel(*args: Any, **kwargs: Any) -> Any:
                try:
                    check_devices({**dict(zip(public.parameters, args, strict=False)), **kwargs})
                    return function(kernels, *args, **kwargs)
                except BadArgument as error:
                    raise ValueError(f"{name}: {error}") from None

            kernel.__dict__["__signature__"] = public
            return kernel

        qualified = f"lockstep::{name}"
        if any(public.parameters[argument].default is None for argument in mutates):
            define_in_place(qualified, bound_to(Kernels()), mutates)
        else:
            torch.library.custom_op(qualified, bound_to(Kernels()), mutates_args=mutates)
        torch.library.register_fake(qualified, bound_to(Tracer()))
        return function

    return register


def define_in_place(name: str, kernel: Callable[..., None], mutates: tuple[str, ...]) -> None:
    """Stands in for custom_op, which in PyTorch 2.11 fails if a call omits a mutated argument."""
    parameters = inspect.signature(kernel).parameters

    def run(*args: Any) -> None:
        kernel(*args)
        for parameter, value in zip(parameters, args, strict=False):
            if parameter in mutates and value is not None:
                torch.autograd.graph.increment_version(value)

    schema = torch.library.infer_schema(kernel, mutates_args=mutates)
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_kernel(name, None, run)  # Unlike impl(), this hides it from Dynamo.


class BadArgument(ValueError):
    pass


def check_devices(arguments: dict[str, Any]) -> None:
    (first, like), *others = [item for item in arguments.items() if isinstance(item[1], Tensor)]
    for name, tensor in others:
        if tensor.device != like.device:
            raise BadArgument(f"{name} is on {tensor.device}, but {first} is on {like.device}")


def check(name: str, tensor: Tensor, dtypes: Any, *shape: Any) -> None:
    """`dtypes` is one or several. A string in `shape` names a size that may be anything."""
    allowed = [dtypes] if isinstance(dtypes, torch.dtype) else dtypes
    if tensor.dtype not in allowed:
        raise BadArgument(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and want != has
        for want, has in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise BadArgument(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")


def read(name: str, tensor: Tensor | None, dtypes: Any, *shape: Any) -> Any:
    """An input as the library takes it: a copy if it is not contiguous."""
    if tensor is None:
        return None
    check(name, tensor, dtypes, *shape)
    return tensor.contiguous()


def written(name: str, tensor: Tensor, dtypes: Any, *shape: Any) -> Tensor:
    check(name, tensor, dtypes, *shape)
    if not tensor.is_contiguous():
        raise BadArgument(f"{name} is written in place, and must be contiguous")
    return tensor


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
