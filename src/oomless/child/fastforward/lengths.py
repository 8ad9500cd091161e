"""The sizes of what a dataset stores for each row. They only say which batches to look at first."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from oomless.child.fastforward import extents, state
from oomless.child.fastforward.contents import MOST_KINDS, contents
from oomless.child.fastforward.holding import heaviest_in_a_row
from oomless.child.fastforward.thresholds import thresholds

_MOST_ROWS = 1_000_000  # that are measured one by one
_MOST_OF_A_RUN = 128
_MOST_CONTENT_BYTES = 1 << 28  # of an Arrow column whose values are looked at


def _is_arrow(value: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and issubclass(type(value), module.Dataset)


def is_exact(dataset: Any) -> bool:
    """Return whether the rows are handed out as they are stored, so that `stored` tells of all."""
    if type(dataset) is data.Subset:
        return is_exact(dataset.dataset)
    if _is_arrow(dataset):
        decodes = any(getattr(feature, "decode", False) for feature in dataset.features.values())
        return dataset.format["type"] != "custom" and not decodes
    return type(dataset) is data.TensorDataset or (state.is_array(dataset) and dataset.dtype != object)


def stored(dataset: Any, rows: int | None = None) -> Tensor | None:
    """Return rows by fields, for the fields whose size varies. None if there is none, or it has not so many rows."""
    try:
        if rows not in (None, len(dataset)):
            return None
        if type(dataset) is data.Subset:
            whole = stored(dataset.dataset)
            return None if whole is None else whole[torch.as_tensor(dataset.indices, device="cpu")]
        varying = [column for column in _columns(dataset, len(dataset)) if column.min() != column.max()]
    except Exception:  # the script's own `__len__`, or an index that is not a number
        return None
    return torch.stack(varying, dim=1) if varying else None


def _with_thresholds(sizes: Tensor) -> Tensor:
    """Add columns in which the sizes above each threshold are zero."""
    return torch.cat([sizes, *(sizes * (sizes <= limit) for limit in thresholds.all if sizes.max() > limit)], dim=1)


def longest_rows(sizes: Tensor | None) -> list[int]:
    """Of what `stored` has returned."""
    return [] if sizes is None else sorted(set(_with_thresholds(sizes).argmax(dim=0).tolist()))


def _arrow_columns(dataset: Any) -> Iterator[Tensor]:
    import pyarrow as arrow
    import pyarrow.compute as compute

    def tensor(column: Any) -> Tensor:
        return torch.tensor(compute.cast(column, arrow.int64()).fill_null(0).to_numpy(), device="cpu")

    order = None if dataset._indices is None else tensor(dataset._indices.column(0))
    for name in dataset.column_names:
        column = dataset.data.column(name)
        if arrow.types.is_struct(column.type) and "bytes" in [field.name for field in column.type]:
            column = compute.struct_field(column, "bytes")  # an encoded image or sound
        for measure in (compute.list_value_length, compute.binary_length):
            with contextlib.suppress(arrow.ArrowException):
                yield tensor(measure(column)) if order is None else tensor(measure(column))[order]
                break
        with contextlib.suppress(arrow.ArrowException, ValueError):
            if contents.matter and column.nbytes <= _MOST_CONTENT_BYTES:
                found = _of_contents(_as_numbers(column))
                yield from found if order is None else (each[order] for each in found)


def _as_numbers(column: Any) -> Any:
    """Of an Arrow column: its numbers, its rows if they are padded to one length, or the number of each text."""
    import pyarrow as arrow
    import pyarrow.compute as compute

    if arrow.types.is_string(column.type) or arrow.types.is_large_string(column.type):
        texts = compute.unique(column)
        return compute.index_in(column, texts).to_numpy() if len(texts) < MOST_KINDS else None
    if not hasattr(column.type, "value_type"):
        return column.to_numpy() if arrow.types.is_primitive(column.type) else None
    if len(compute.unique(compute.list_value_length(column))) > 1 or not arrow.types.is_integer(column.type.value_type):
        return None
    return compute.list_flatten(column).to_numpy().reshape(len(column), -1)


def _of_contents(array: Any) -> list[Tensor]:
    return [torch.from_numpy(column).long() for column in contents.columns(array).values()]


def _size(row: Any) -> int:
    if type(row) in (int, float):  # it may be a length
        return int(abs(row)) if abs(row) < 1 << 62 else 0
    if type(row) in (list, tuple) and row and type(row[0]) is int:
        return len(row) if len(row) > 4 else max(map(_size, row))
    return extents.longest(row)


def _columns(holder: Any, rows: int, depth: int = 3) -> Iterator[Tensor]:
    kind = type(holder)
    if _is_arrow(holder):
        yield from _arrow_columns(holder) if len(holder) == rows else ()
    elif state.is_kind_of_frame(kind) and holder.ndim == 2:
        for name in holder.columns:
            yield from _columns(holder[name].tolist(), rows)
    elif state.is_kind_of_frame(kind) or state.is_array(holder):
        if holder.ndim and len(holder) == rows and not getattr(holder, "is_cuda", False):
            found = _of_contents(holder)
            yield from _columns(holder.tolist(), rows) if holder.ndim == 1 and not found else found
    elif issubclass(kind, (list, tuple)) and len(holder) == rows:
        if 0 < rows <= _MOST_ROWS:
            yield torch.tensor(list(map(_size, holder)), device="cpu")
        if 0 < rows <= _MOST_ROWS and {*map(type, holder)} == {str}:
            yield from (torch.tensor(list(map(each, holder)), device="cpu") for each in extents.TOKEN_GUESSES.values())
    elif depth:
        parts = dict.values(holder) if issubclass(kind, dict) else (vars(kind) | state.fields(holder)).values()
        parts = holder if kind is tuple else parts
        for part in list(parts)[:64]:
            yield from _columns(part, rows, depth - 1)


def heaviest(sizes: Tensor, batches: list[Any], held_batches: int) -> tuple[list[int], list[float]]:
    """Return the batches that are largest when padded, when joined, and with a cost that grows as the square.

    Add some of the heaviest run of those that are held together. The second result is the padded size of each batch.
    """
    try:
        rows = sizes[torch.tensor([int(row) for batch in batches for row in batch], device="cpu")]
    except (TypeError, ValueError, IndexError):  # the keys are not row numbers
        return [], []
    counts = torch.tensor([len(batch) for batch in batches], device="cpu")
    batch_of_row = torch.repeat_interleave(counts)[:, None].expand_as(rows)

    def reduce(how: str) -> Tensor:
        return rows.new_zeros(len(counts), rows.shape[1]).scatter_reduce(0, batch_of_row, rows, how, include_self=False)

    longest, joined = reduce("amax").double(), reduce("sum")
    padded, is_padded = longest.sum(dim=1) * counts, (reduce("amin") < longest).any(dim=1)
    costs = [
        padded,
        padded * is_padded,
        padded * ~is_padded,
        longest.square().sum(dim=1) * counts,
        joined.sum(1),
    ]
    costs += joined.unbind(dim=1)
    costs += (padded[:, None] * longest[:, sizes.amax(dim=0) == 1]).unbind(dim=1)  # with a row of each task
    costs += (_with_thresholds(longest) * counts[:, None]).unbind(dim=1)
    costs += _with_thresholds(longest * counts[:, None]).unbind(dim=1)
    found = [int(at) for cost in costs for at in cost.topk(min(2, len(cost))).indices]
    if held_batches:
        run = range(len(batches))[heaviest_in_a_row(padded, held_batches)[0] :][:held_batches]
        found += [*run[:: math.ceil(len(run) / _MOST_OF_A_RUN)], run[-1]]
    return list(dict.fromkeys(found)), padded.tolist()
