"""Give small tensors their true values, so that masks, lengths and loop conditions steer as on a real card.

PyTorch's own CUDA kernel always runs: it allocates, and computes nothing. If every operand is known and the result is
small, the same op then runs on the host's copies. Otherwise the result is unknown.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import (
    assumptions,
    bounds,
    counting,
    draws,
    graphs,
    kernels,
    lbfgs,
    lookalikes,
    permutations,
    ranges,
    reads,
    shadows,
    solvers,
)
from oomless.child.device.kernels import Kernel
from oomless.child.device.operations import operations
from oomless.runtime.hooks.patching import around, relay

# These neither read nor write contents.
_LEFT_ALONE: tuple[str, ...] = (
    "empty",
    "resize",
    "set_",
    "record_stream",
    "is_set_to",
    "is_pinned",
    "_reshape_alias",
    "_assert",
)
# `2 ** tensor` calls this with a number on the card, which the dispatcher cannot hand to Python.
_LEFT_ALONE += ("pow.Tensor_Tensor_out",)
# These belong to a model's arithmetic or to its optimizer, however small. So no loss and no logit is ever known.
_NEVER_COMPUTED = (
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "_addmm", "_int_mm", "_scaled_mm", "_grouped_mm"),
    *("_foreach", "_fused", "native_dropout", "_flash", "_efficient", "_scaled_dot", "_thnn", "_slow_conv"),
    *("slow_conv", "_conv", "conv_", "cudnn", "_cudnn", "native_batch_norm", "_native_batch_norm", "_batch_norm"),
    "_use_cudnn",
)
# In-place ops that do not read what they replace.
_OVERWRITING = ("fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_")

# Random draws are as good as the real run's, but must not move the script's own generator.
_generator = torch.Generator(device="cpu")
_HOST = torch.device("cpu")
# The host has no kernel of these for the types that the card takes.
_ON_HOST = {torch.ops.aten.histc.default: lambda values, *rest: torch.histc(values.double(), *rest).to(values.dtype)}


class _Op:
    """What the schema says about one op. Read at its first call: most ops are never called."""

    def __init__(self, name: str) -> None:
        self.call = kernels.op_named(name)
        arguments = self.call._schema.arguments
        written = [(at, a) for at, a in enumerate(arguments) if a.alias_info is not None and a.alias_info.is_write]
        self.written_positions = [at for at, a in written if not a.kwarg_only]
        self.written_names = [a.name for _, a in written if a.kwarg_only]
        self.writes = bool(written)
        self.overwrites = name.partition(".")[0] in _OVERWRITING
        self.tensor_positions = [at for at, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]
        self.draws = any(a.name == "generator" and a.kwarg_only for a in arguments)
        self.computed = not name.startswith(_NEVER_COMPUTED) and (
            self.draws or torch.Tag.nondeterministic_seeded not in self.call.tags
        )
        self.rule = ranges.RULES.get(name)
        self.reads_first = self.tensor_positions[:1] == [0] and not self.overwrites
        has_one_result = len(self.call._schema.returns) == 1
        self.is_pointwise = self.computed and has_one_result and not written and torch.Tag.pointwise in self.call.tags

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = [args[at] for at in self.written_positions if at < len(args)]
        return given + [kwargs.get(name) for name in self.written_names]


def _largest_known(values: Any) -> int:
    """Elements in the largest tensor among `values`, or -1 if one of them is unknown."""
    largest = 0
    for value in values:
        if isinstance(value, Tensor):
            elements = shadows.known_elements(value) if value.is_cuda else 0
            if elements < 0:
                return -1
            largest = max(largest, elements)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            inner = _largest_known(value)
            if inner < 0:
                return -1
            largest = max(largest, inner)
    return largest


def _spreads(args: tuple[Any, ...]) -> bool:
    return any(isinstance(arg, Tensor) and shadows.is_spread(arg) for arg in args)


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return shadows.snapshot(value) if value.is_cuda else value
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    return _HOST if isinstance(value, torch.device) else value


def _computed(value: Any) -> Any:
    """Return what `_on_host` gave, with its deferred parts computed."""
    if isinstance(value, list):
        return [_computed(item) for item in value]
    if isinstance(value, dict):
        return {name: _computed(item) for name, item in value.items()}
    return value() if isinstance(value, functools.partial) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _give_up(op: _Op, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if op.is_pointwise and shadows.can_defer(args) and result.numel() > shadows.SMALL_FLOATS:
        shadows.defer(result, functools.partial(op.call, **kwargs), args)
    else:
        _forget(op, result, args, kwargs)


def _forget(op: _Op, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Make all that the op wrote unknown. A kernel may have started its result from zeros, which were known."""
    written = op.targets(args, kwargs) if op.writes else result
    if operations.captured is not None:
        operations.captured.update(map(shadows.address, _tensors(written)))
    if op.rule is None or (type(result) is Tensor and result.is_floating_point()):
        shadows.forget_all(written)
        return
    results = _tensors(written)
    found = ranges.of_results(op.rule, results, args, kwargs) if not operations.are_hidden() else []
    shadows.forget_all(results)
    for tensor, limits in zip(results, found, strict=False):
        if limits is not None and tensor.is_cuda:
            shadows.keep_whole(tensor, limits)


@relay
def _compute(op: _Op, original: Kernel, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any], largest: int) -> Any:
    # Host copies are taken first: a kernel may call other ops on its operands. Shadows are never changed in place.
    host_args = [None if op.overwrites and at == 0 else _on_host(value) for at, value in enumerate(args)]
    host_kwargs = {name: _on_host(value) for name, value in kwargs.items() if name not in op.written_names}
    result = original(keys, *args, **kwargs)
    if isinstance(result, bool):  # torch.equal
        return op.call(*_computed(host_args), **_computed(host_kwargs))
    outputs = _tensors(op.targets(args, kwargs) if op.writes else result)
    values: list[Tensor] = []
    limits = (shadows.SMALL_FLOATS if op.is_pointwise else shadows.size_limit(output.dtype) for output in outputs)
    if all(
        t.layout is torch.strided and t.numel() <= max(largest, most) for t, most in zip(outputs, limits, strict=True)
    ):
        values = _run_on_host(op, _computed(host_args), _computed(host_kwargs), args, kwargs)
    if len(values) != len(outputs):
        _give_up(op, result, args, kwargs)
        return result
    for output, value in zip(outputs, values, strict=True):
        if output.is_cuda and output.shape == value.shape:
            shadows.write(output, value)
        else:
            shadows.forget(output)
    return result


def _run_on_host(
    op: _Op, host_args: list[Any], host_kwargs: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Tensor]:
    def blank(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    try:
        for at in op.written_positions:
            host_args[at] = blank(args[at]) if op.overwrites else host_args[at].clone()
        host_kwargs |= {name: blank(kwargs[name]) for name in op.written_names}
        if op.draws:
            host_kwargs["generator"] = _generator
        value = _ON_HOST.get(op.call, op.call)(*host_args, **host_kwargs)
    except (RuntimeError, IndexError, AttributeError):  # no host kernel for this op, type or list of targets
        return []
    return _tensors(op.targets(tuple(host_args), host_kwargs) if op.writes else value)


@relay
def _run(op: _Op, original: Kernel, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op.computed and not operations.are_hidden() and not (op.is_pointwise and _spreads(args)):
        largest = _largest_known(args[1:] if op.overwrites else args)
        if largest >= 0 and _largest_known(v for k, v in kwargs.items() if k not in op.written_names) >= 0:
            return _compute(op, original, keys, args, kwargs, largest)
    result = original(keys, *args, **kwargs)
    (_forget if operations.are_hidden() else _give_up)(op, result, args, kwargs)
    return result


def _with_values(name: str, original: Kernel) -> Kernel:
    op: _Op | None = None
    running, known, address = operations.running, shadows.known, shadows.address

    @relay
    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal op
        if op is None:
            op = _Op(name)
        running.append((name, args))
        try:
            for at in op.tensor_positions:
                if isinstance(args[at], (int, float, complex)):
                    args = (*args[:at], kernels.as_tensor(args[at], args[0 if at else -1]), *args[at + 1 :])
            # In most calls the first operand is unknown, which settles it.
            if not op.computed or (
                op.reads_first and args[0].is_cuda and address(args[0]) not in known and args[0].numel()
            ):
                result = original(keys, *args, **kwargs)
                if (
                    op.is_pointwise
                    and type(result) is Tensor
                    and result.is_floating_point()
                    and operations.captured is None
                ):
                    known.pop(address(result), None)
                else:
                    _forget(op, result, args, kwargs)
            else:
                result = _run(op, original, keys, args, kwargs)
        finally:
            running.pop()
        if operations.watcher is not None:
            operations.watcher(result)
        return result

    return run


def running_operation() -> tuple[str, tuple[Any, ...]] | None:
    """Return the name and the operands of the outermost op that is running."""
    return operations.running[0] if operations.running else None


@contextlib.contextmanager
def foreign_kernel() -> Iterator[None]:
    operations.foreign_kernels += 1
    try:
        yield
    finally:
        operations.foreign_kernels -= 1


def _is_view(name: str) -> bool:
    packet, _, overload = name.partition(".")
    results = torch._C._get_schema(f"aten::{packet}", overload).returns
    return any(result.alias_info is not None and not result.alias_info.is_write for result in results)


def install() -> None:
    own = {*reads.OPS, *assumptions.OPS, *counting.OPS}
    for name in kernels.cuda_op_names():
        if "::" not in name and name not in own and not name.startswith(_LEFT_ALONE) and not _is_view(name):
            kernels.replace(name, "CUDA", lambda original, name=name: _with_values(name, original))  # type: ignore[misc]

    @around(torch.autograd, "_make_grads")
    def seed_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        seeds = original(*args, **kwargs)
        # No gradient is worth computing.
        shadows.forget_all([shadows.unwrapped(seed) for seed in seeds if isinstance(seed, Tensor)])
        return seeds

    reads.install()
    counting.install()
    assumptions.install()
    bounds.install()
    for part in (draws, lbfgs, lookalikes, permutations, solvers):
        part.install()
    graphs.install()
