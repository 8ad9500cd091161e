"""The items that steps keep may differ by path or by a factor, as with images of several scales."""

import collections
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from oomless.child.fastforward import containers
from oomless.child.fastforward.forecast import Steps
from oomless.child.fastforward.paths import Path
from oomless.child.fastforward.state import Reading

_MOST_ITEMS, _MOST_VALUES = 64, 64  # that one step adds; of a factor


class _Added:
    """To one container, along one path."""

    def __init__(self, path: Path) -> None:
        self.runs, self.factors = 0, set(path.factors)
        # By factor, for as long as each of its values has gone with one size. None stands for a constant.
        self.sizes: dict[Hashable, dict[Any, int]] = {site: {} for site in (None, *path.factors)}

    def note(self, values: Mapping[Hashable, Any], size_bytes: int) -> None:
        self.runs += 1
        for site, sizes in list(self.sizes.items()):
            if sizes.setdefault(values.get(site), size_bytes) != size_bytes or len(sizes) > _MOST_VALUES:
                del self.sizes[site]

    def mean_bytes(self, steps: Callable[[], Steps | None]) -> float | None:
        import numpy

        if None in self.sizes:
            return self.sizes[None][None]
        for site, sizes in self.sizes.items():
            if self.runs > len(sizes) and None not in sizes and (ahead := steps()) and site in ahead.sizes:
                values, size_bytes = zip(*sorted(sizes.items()), strict=True)
                if values[0] <= ahead.sizes[site].min() and ahead.sizes[site].max() <= values[-1]:
                    return float(numpy.interp(ahead.sizes[site], values, size_bytes).mean())
        return None


class ItemSizes:
    def __init__(self) -> None:
        self._added: dict[int, dict[Path, _Added]] = collections.defaultdict(dict)  # by the container's length

    def note(self, path: Path, readings: Mapping[int, Reading]) -> None:
        """After a run, with the containers that grow."""
        for name, reading in readings.items():
            is_ordered = isinstance(reading.subject, (list, collections.deque, dict))
            if is_ordered and 0 < (count := path.runs[-1].stride(name)) <= _MOST_ITEMS:
                items: Any = containers.items_in(reading.subject)
                blocks = (containers.blocks_of(item).values() for item in itertools.islice(reversed(items), count))
                if (added := self._added[name].get(path)) is None or added.factors != path.factors.keys():
                    added = self._added[name][path] = _Added(path)
                added.note(path.latest_sizes, sum(map(sum, blocks)) // count)

    def mean_bytes(
        self, name: int, runs: collections.Counter[Path], log: Callable[[], Mapping[Path, Steps]]
    ) -> float | None:
        """Of the items that so many runs would add. None if all were alike so far, or nothing tells their sizes."""
        known = self._added.get(name, {})
        counts = {path: n * path.runs[-1].stride(name) for path, n in runs.items() if path.runs[-1].stride(name) > 0}
        sizes = {size for added in known.values() for each in added.sizes.values() for size in each.values()}
        if len(sizes) < 2 or not counts or not counts.keys() <= known.keys():
            return None
        total = 0.0
        for path, count in counts.items():
            if (mean := known[path].mean_bytes(lambda path=path: log().get(path))) is None:  # type: ignore[misc]
                return None
            total += mean * count
        return total / sum(counts.values())
