"""What an operator asks of any card: arithmetic and bytes, from its shapes and types alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from oomless.protocol.events.operators import Operand, Operator

_HALF = ("float16", "bfloat16")
_TILE = 64  # rows or columns of a product that a block of threads computes, at least
_ALIGNMENT_BYTES = 16  # of a matrix's rows, for the fast tensor-core kernels


class Kind(str, Enum):
    """Kernels of one kind reach the same share of a card's rates."""

    MATMUL = "matmul"
    MISALIGNED_MATMUL = "misaligned_matmul"
    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    FLASH_ATTENTION = "flash_attention"
    CUDNN_ATTENTION = "cudnn_attention"
    EFFICIENT_ATTENTION = "efficient_attention"
    ELEMENTWISE = "elementwise"
    STRIDED = "strided"  # element by element, without vector loads
    NORMALISATION = "normalisation"  # reads its input more than once
    HOST_COPY = "host_copy"
    COLLECTIVE = "collective"


@dataclass(frozen=True, kw_only=True)
class Demand:
    kind: Kind
    size_bytes: float
    flops: float = 0  # of a product
    dtype: str = "float32"  # of a product
    elements: float = 0  # that are worked on one by one
    is_recurrent: bool = False


def _elements(operand: Operand) -> int:
    return math.prod(operand.shape)


def _bytes(operand: Operand) -> int:
    """A dimension that is only broadcast is read once."""
    sizes = (size for size, stride in zip(operand.shape, operand.strides, strict=True) if stride or not size)
    return math.prod(sizes) * operand.item_bytes if operand.is_on_card else 0


def _all_bytes(operator: Operator) -> int:
    return sum(map(_bytes, [*operator.inputs.values(), *operator.outputs]))


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_aligned(matrix: Operand) -> bool:
    return len(matrix.shape) < 2 or not max(matrix.strides[-2:]) * matrix.item_bytes % _ALIGNMENT_BYTES


def _matmul(operator: Operator) -> Demand:
    inputs = list(operator.inputs.values())
    left, right = inputs[1:3] if "add" in operator.name else inputs[:2]
    *batch, rows, depth = [1, *left.shape]
    columns = operator.outputs[0].shape[-1] if len(right.shape) > 1 else 1
    matrices = left, right, operator.outputs[0]
    is_aligned = left.dtype not in _HALF or all(map(_is_aligned, matrices))
    # Tensor cores work on whole tiles. The ordinary cores have kernels for thin matrices.
    tile = _TILE if left.dtype in _HALF else 1
    return Demand(
        kind=Kind.MATMUL if is_aligned else Kind.MISALIGNED_MATMUL,
        flops=2 * math.prod(batch) * _padded(rows, tile // 4 or 1) * _padded(columns, tile) * depth,
        dtype=left.dtype,
        size_bytes=sum(map(_bytes, matrices)),
    )


def _quantised_matmul(operator: Operator) -> Demand:
    """Of bitsandbytes, whose weights are packed: the result tells their width."""
    rows, columns = operator.inputs["A"], operator.outputs[0].shape[-1]
    if operator.inner_launches:  # it only unpacks the weights, for an ordinary product
        unpacked_bytes = rows.shape[-1] * columns * rows.item_bytes
        return Demand(kind=Kind.STRIDED, size_bytes=_bytes(operator.inputs["B"]) + unpacked_bytes)
    flops = 2 * _elements(rows) * columns
    return Demand(kind=Kind.MATMUL, flops=flops, dtype=rows.dtype, size_bytes=_all_bytes(operator))


def _convolved(pictures: Operand, weight: Operand, features: Operand, groups: int, passes: int) -> Demand:
    """`features` is the side that has as many channels as the weight has filters."""
    filters, channels, *window = weight.shape
    places = _elements(features) // max(filters, 1) * math.prod(window)
    size_bytes = passes * sum(map(_bytes, (pictures, weight, features)))
    if channels == 1 and groups > 1:
        return Demand(kind=Kind.DEPTHWISE, elements=passes * places * filters, size_bytes=size_bytes)
    if weight.dtype in _HALF and pictures.strides[1] != 1:
        # Tensor cores take channels last, so cuDNN transposes each operand, except for a plain matrix product.
        size_bytes *= 1 if passes == 1 and math.prod(window) == 1 else 3
    flops = 2 * passes * places * groups * _padded(filters // groups, 16) * _padded(channels, 8)
    return Demand(kind=Kind.CONVOLUTION, flops=flops, dtype=weight.dtype, size_bytes=size_bytes)


def _convolution(operator: Operator) -> Demand:
    inputs, options = operator.inputs, operator.options
    weight = inputs["weight"]
    if "grad_output" in inputs:
        sides = inputs.get("input") or inputs["self"], inputs["grad_output"]
        passes = sum(options.get("output_mask", (True, True))[:2])
    else:
        sides, passes = (next(iter(inputs.values())), operator.outputs[0]), 1
    pictures, features = sides[::-1] if options.get("transposed") or "transpose" in operator.name else sides
    return _convolved(pictures, weight, features, max(pictures.shape[1] // weight.shape[1], 1), passes)


def _attention(operator: Operator) -> Demand:
    inputs, options = operator.inputs, operator.options
    query, key, value = inputs["query"], inputs["key"], inputs["value"]
    if len(query.shape) == 3:  # rows of several lengths, end to end
        rows = max(_elements(inputs["cum_seq_q"]) - 1, 1)
        queries, keys = query.shape[0] // rows, key.shape[0] // rows
    else:
        axis = 2 if "scaled_dot" in operator.name or "cudnn" in operator.name else 1
        queries, keys = query.shape[axis], key.shape[axis]
    is_causal = options.get("is_causal") or options.get("custom_mask_type")
    # Each block of queries costs about two blocks of keys to set up and to finish.
    seen = (keys - min(queries, keys) / 2 + _TILE if is_causal else keys) + 2 * _TILE
    heads = _elements(query) // max(queries * query.shape[-1], 1)
    widths = _padded(query.shape[-1], 32) + _padded(value.shape[-1], 32)
    flops = 2 * heads * (queries if queries < 16 else _padded(queries, _TILE)) * seen * widths
    kinds = {"flash": Kind.FLASH_ATTENTION, "cudnn": Kind.CUDNN_ATTENTION}
    return Demand(
        kind=next((kind for word, kind in kinds.items() if word in operator.name), Kind.EFFICIENT_ATTENTION),
        flops=flops * 2.5 if "backward" in operator.name else flops,
        dtype=query.dtype,
        size_bytes=_all_bytes(operator),
    )


def _recurrent(operator: Operator) -> Demand:
    """Each weight meets each token once, and twice more on the way back."""
    tokens, weights = math.prod(operator.inputs["input"].shape[:-1]), operator.inputs["weight"]
    flops = 2 * tokens * _elements(weights) * (2 if "backward" in operator.name else 1)
    return Demand(
        kind=Kind.MISALIGNED_MATMUL,
        flops=flops,
        dtype=weights.dtype,
        size_bytes=_all_bytes(operator),
        is_recurrent=True,
    )


def _is_dense(operand: Operand) -> bool:
    axes = sorted((stride, size) for size, stride in zip(operand.shape, operand.strides, strict=True) if size > 1)
    return all(stride == math.prod(size for _, size in axes[:at]) for at, (stride, _) in enumerate(axes))


def _element_by_element(operator: Operator, inputs: list[Operand] | None = None) -> Demand:
    """Vector loads need operands of one type, laid out alike and without gaps."""
    inputs = list(operator.inputs.values()) if inputs is None else inputs
    operands = [each for each in (*inputs, *operator.outputs) if each.is_on_card and _elements(each) > 1]
    layouts = {tuple((n, s) for n, s in zip(each.shape, each.strides, strict=True) if n > 1) for each in operands}
    is_plain = len(layouts) <= 1 and all(map(_is_dense, operands))
    return Demand(
        kind=Kind.ELEMENTWISE if is_plain else Kind.STRIDED,
        elements=max(map(_elements, operands), default=0),
        size_bytes=sum(map(_bytes, operands)),
    )


def _overwriting(operator: Operator) -> Demand:
    return _element_by_element(operator, list(operator.inputs.values())[1:])


def _copy(operator: Operator) -> Demand:
    target, source = operator.inputs["self"], operator.inputs.get("src")
    if source is not None and source.is_on_card != target.is_on_card:
        return Demand(kind=Kind.HOST_COPY, size_bytes=_bytes(source) + _bytes(target))
    return _overwriting(operator)


def _picking(operator: Operator) -> Demand:
    """It reads only what it returns."""
    result = operator.outputs[0]
    return Demand(kind=Kind.STRIDED, elements=_elements(result), size_bytes=2 * _bytes(result))


def _placing(operator: Operator) -> Demand:
    """It writes only what it is given."""
    given = list(operator.inputs.values())[1:]
    return Demand(
        kind=Kind.STRIDED, elements=max(map(_elements, given), default=0), size_bytes=2 * sum(map(_bytes, given))
    )


def _streaming(operator: Operator) -> Demand:
    """Its operands differ in shape, but each is read or written in order."""
    return Demand(kind=Kind.ELEMENTWISE, size_bytes=_all_bytes(operator))


def _normalisation(operator: Operator) -> Demand:
    size_bytes, largest = _all_bytes(operator), max(operator.inputs.values(), key=_elements)
    if "batch_norm" in operator.name and (operator.options.get("training") or "backward" in operator.name):
        size_bytes += sum(map(_bytes, operator.inputs.values()))  # a pass of its own for the statistics
    return Demand(kind=Kind.NORMALISATION, elements=_elements(largest), size_bytes=size_bytes)


def _fused_optimizer(operator: Operator) -> Demand:
    return Demand(kind=Kind.ELEMENTWISE, size_bytes=_all_bytes(operator) - _bytes(operator.inputs["grads"]))


def _collective(operator: Operator) -> Demand:
    """The size of the whole tensor. A ring sends it once to gather or to scatter it, and twice to reduce it."""
    size_bytes = max(map(_bytes, operator.inputs.values()), default=0)
    return Demand(kind=Kind.COLLECTIVE, size_bytes=size_bytes * (2 if "allreduce" in operator.name else 1))


_FORMULAS: dict[Callable[[Operator], Demand], tuple[str, ...]] = {
    _matmul: (
        *("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "_addmm_activation"),
        *("_int_mm", "_scaled_mm", "_grouped_mm"),
    ),
    _convolution: (
        *("cudnn_convolution", "cudnn_convolution_transpose", "cudnn_convolution_relu", "convolution_backward"),
        *("_conv_depthwise2d", "conv_depthwise3d", "_slow_conv2d_forward", "_slow_conv2d_backward"),
    ),
    _recurrent: ("_cudnn_rnn", "_cudnn_rnn_backward"),
    _copy: ("copy_",),
    _overwriting: ("fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"),
    _picking: ("index", "index_select", "gather", "take", "nll_loss_forward", "nll_loss2d_forward"),
    _placing: ("_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"),
    _streaming: ("sum", "mean", "amax", "max", "argmax", "all", "any", "linalg_vector_norm"),
    _fused_optimizer: ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"),
}
_BY_NAME = {f"aten::{name}": formula for formula, names in _FORMULAS.items() for name in names}
_BY_NAME |= {f"bitsandbytes::{name}": _quantised_matmul for name in ("gemm_4bit", "int8_linear_matmul")}


def _formula(operator: Operator) -> Callable[[Operator], Demand]:
    name = operator.name
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith("c10d::"):
        return _collective
    if "attention" in name and {"query", "key", "value"} <= operator.inputs.keys():
        return _attention
    if not name.startswith("aten::") or "_foreach" in name:
        return _streaming
    return _normalisation if "_norm" in name or "softmax" in name else _element_by_element


def of(operator: Operator) -> Demand:
    try:
        return _formula(operator)(operator)
    except (LookupError, ValueError, ZeroDivisionError):  # an empty, sparse or nested operand
        return _streaming(operator)
