"""Where rows were only sampled, find the longest that would fit: make each step's batches longer than the last's."""

import math
import os
from collections import UserDict
from typing import Any

import torch

from oomless.child.fastforward import containers, extents
from oomless.child.fastforward.sources import Data, all_data
from oomless.child.tracking.tracker import modules, timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.coverage import STRETCH_VARIABLE, LengthFits

_FACTOR = 1.12
_MOST_STEPS = 40


def _stretched(value: Any, length: int, longer: int) -> Any:
    if isinstance(value, torch.Tensor):
        axes = [axis for axis, size in enumerate(value.shape) if size == length and (axis or value.ndim == 1)]
        for axis in axes:
            value = containers.lengthened(value, axis, longer)
    elif isinstance(value, (dict, UserDict)):
        for key in list(value):
            value[key] = _stretched(value[key], length, longer)
    elif type(value) in (list, tuple):
        return type(value)(_stretched(part, length, longer) for part in value)
    return value


class Stretcher:
    def __init__(self) -> None:
        self._steps = 0
        self._updates = 1  # the optimizer has its state after the first
        self._length = 0

    @property
    def wanted(self) -> tuple[int, ...]:
        """The dataset's number and the longest length seen in it, in the rehearsal that is made for this."""
        return tuple(map(int, os.environ.get(STRETCH_VARIABLE, "").split()))

    def is_for(self, data: Data) -> bool:
        return bool(wanted := self.wanted) and all_data[wanted[0] : wanted[0] + 1] == [data]

    def stretch(self, batch: Any, data: Data) -> Any:
        if not self.is_for(data):
            return batch
        updates = timeline.tally.updates or timeline.tally.backwards // 64
        if updates > self._updates:
            # A batch may be fetched a step ahead, so it is the model that tells which length has run.
            if self._length and modules.input_length() >= self.wanted[1]:
                channel.emit(LengthFits(modules.input_length()))
            if self._steps == _MOST_STEPS:
                raise SystemExit
            self._updates, self._steps = updates, self._steps + 1
            self._length = math.ceil(self._length * _FACTOR) or self.wanted[1]
        return _stretched(batch, extents.longest(batch), self._length) if self._length else batch


stretcher = Stretcher()
