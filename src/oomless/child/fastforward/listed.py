"""What skipped steps would keep, by the items that they add to containers. Each container may have another pace."""

import collections
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch

from oomless.child.fastforward import containers
from oomless.child.fastforward.forecast import Landing
from oomless.child.fastforward.notes import Place
from oomless.child.fastforward.state import Kind

_KINDS = (list, collections.deque, dict)
_FIRST_ITEMS, _LAST_ITEMS = 3, 8
_LEAST_BLOCK_BYTES = 512
_UNLISTED_SHARE = 0.1


@dataclass(frozen=True)
class Listed:
    blocks: float
    size_bytes: float  # at least
    is_exact: bool  # all that is kept is listed, and the items of each container have one size


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cuda and tensor.layout is torch.strided


def _blocks_of(item: Any) -> dict[int, int]:
    """Return their sizes by address."""
    storages = (each.untyped_storage() for each in containers.tensors_of(item) if _is_dense(each))
    return {each.data_ptr(): math.ceil(each.nbytes() / _LEAST_BLOCK_BYTES) * _LEAST_BLOCK_BYTES for each in storages}


def _own_blocks(container: Any) -> list[list[int]]:
    """Return the sizes of the blocks that some of its items have, and the first has not."""
    items: Any = containers.items_in(container)
    sample = [*itertools.islice(items, _FIRST_ITEMS), *itertools.islice(reversed(items), _LAST_ITEMS)]
    first, *others = map(_blocks_of, {id(item): item for item in sample}.values())
    return [[size for address, size in each.items() if address not in first] for each in others]


def listed(place: Place, landing: Landing, blocks: float) -> Listed | None:
    """`blocks` is by how many there will be more. None if the items would have more: some stand in two containers."""
    added = dropped = size_bytes = 0.0
    is_even = True
    for name, before in place.values.items():
        reading, more = place.snapshot.readings[name], landing.values[name] - before
        if more and before and reading.kind is Kind.LENGTH and isinstance(reading.subject, _KINDS):
            sizes = _own_blocks(reading.subject) or [[]]
            least = min(sizes, key=sum)
            added, dropped = added + max(more, 0) * len(least), dropped + max(-more, 0) * len(least)
            size_bytes += max(more, 0) * sum(least)
            is_even &= sum(least) == max(map(sum, sizes))
    unlisted, slack = blocks + dropped - added, _UNLISTED_SHARE * added
    return Listed(added, size_bytes, is_even and unlisted <= slack) if added and unlisted >= -slack else None
