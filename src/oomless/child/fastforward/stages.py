"""A counter picks rows of a table that no forecast has, such as a DataFrame of stages. The pick counts as an index."""

import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from oomless.child.fastforward import paths, traced
from oomless.child.fastforward.operands import labels_of, written
from oomless.child.fastforward.traced import is_live, plain

_VARIABLE = re.compile(r"v\[\d+\]")


def _column(variable: Any) -> Any:
    """So that many steps give a mask each."""
    return sys.modules["numpy"].asarray(variable)[..., None]


def _mask_index(masks: Any) -> Any:
    """It rises as a mask fills up, or as its one true place moves on."""
    return masks @ sys.modules["numpy"].arange(1, masks.shape[-1] + 1)


paths.FUNCTIONS |= {"column": _column, "mask_index": _mask_index}


def note_mask(frame: FrameType, mask: Any, formula: str) -> None:
    """As in `stages[stages.start <= step]`. Any other operand is passed over."""
    if getattr(mask, "dtype", None) == "bool" and mask.ndim == 1:
        masks = _VARIABLE.sub(r"column(\g<0>)", formula)
        traced.conclude(frame, int(_mask_index(mask)), paths.checked(f"mask_index({masks})"), [], True)


def note_labels(frame: FrameType, operands: Sequence[Any]) -> None:
    """As in `stages.loc[:step]` or `stages.asof(step)`."""
    for number in filter(is_live, operands) if (labels := labels_of(operands[0])) is not None else ():
        formula = paths.checked(f"{written(labels)}.searchsorted({number.formula}, 'right')")
        traced.conclude(frame, int(labels.searchsorted(plain(number), "right")), formula, [], True)
