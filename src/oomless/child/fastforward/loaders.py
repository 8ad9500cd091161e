"""A DataLoader's iterator that can be moved on, and that finds its worst batches by making them."""

import collections
import contextlib
import copy
import itertools
import math
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data import _utils, dataloader

from oomless.child.device import ram
from oomless.child.fastforward import extents, lengths, sources, workers
from oomless.child.fastforward.counters import Counters
from oomless.child.fastforward.draws import draws
from oomless.child.fastforward.extents import Extent, Maxima
from oomless.child.fastforward.orders import Order
from oomless.child.fastforward.rhythms import Rhythms
from oomless.child.fastforward.sources import Data, Source
from oomless.child.fastforward.state import Followed, SpareKey, attributes
from oomless.child.fastforward.streams import Stream
from oomless.child.fastforward.stretching import stretcher
from oomless.child.fastforward.traced import plain, tape
from oomless.child.process import representatives
from oomless.child.script import unknown_flow, user_code
from oomless.child.tracking.tracker import timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.memory import RowLengths
from oomless.protocol.plan import PLAN
from oomless.runtime.hooks.patching import around, relay

_MOST_ROWS = 2_000_000  # of an epoch's order that are drawn; later positions repeat these
_WHOLE_SHARE = 0.9
_BROKEN: Extent = {((), "error"): 1}
_FEWEST_SUBSETS = 3  # two may be a fixed split
_SAMPLE_SECONDS = 1.5  # for data that could not be read to its end in any case


class Rows(Data):
    """A dataset whose rows are asked for by key."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(type(dataset).__name__)
        self.passes = 0
        self.long_rows: dict[Any, None] = {}  # the keys in the largest batches
        self.longest_made: list[int] = []  # if the script indexes it itself
        self.mixed_in: set[Any] = set()  # the phases in which those were tried together
        self.rhythms = Rhythms()
        self.share = 1.0  # of its rows that the latest pass has come to, where another pass would draw others
        self.is_wanted_whole = False  # passes are skipped that would come to the rest
        self.has_read_all = False  # of those, as far as there was time
        self.is_exact = lengths.is_exact(dataset)
        self.longest: Extent = {}  # along the axes of a row, before the latest pass
        self.stored: list[Tensor | None] = []  # once they are read
        self.has_shown_all = False  # in an earlier pass
        self.before: Rows | None = None  # that the same lines have iterated
        self._first_keys: Any = None

    @property
    def is_another_shard(self) -> bool:
        """Whether its rows have other sizes than those before, in whatever order. Later ones may have any."""
        if self.before is None or not self.is_varied or self.name == "Subset":  # see `with_longest_rows`
            return False
        return self._digest != self.before._digest

    @property
    def _digest(self) -> object:
        return next((int(sizes.sum()) for sizes in self.stored if sizes is not None), self.largest)

    def is_outgrown_by(self, extent: Extent) -> bool:
        """Return whether it has a longer row than the earlier passes had, as when each epoch cuts them later."""
        return any(size > self.longest.get(key, size) for key, size in extent.items())

    def in_place_of(self, keys: Any) -> Any:
        """A cache by name would miss the rows whose steps were skipped, so later passes repeat a batch that was run."""
        if self._first_keys is None:
            self._first_keys = keys
        if not (self.has_shown_all and SpareKey.__subclasses__()):
            return keys
        return self._first_keys[: len(keys)] if type(keys) is list else self._first_keys


def _shuffler(sampler: Any) -> Any:
    """Return the sampler within that draws another order for each epoch, if there is one."""
    kinds = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
    while sampler is not None and not isinstance(sampler, kinds):
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    return sampler if getattr(sampler, "shuffle", True) else None


def _drawable_rows(count: int, shuffler: Any) -> Tensor:
    if isinstance(shuffler, data.WeightedRandomSampler):
        return shuffler.weights.cpu().nonzero().flatten()
    is_listed = isinstance(shuffler, data.SubsetRandomSampler)
    return torch.as_tensor(shuffler.indices, device="cpu") if is_listed else torch.arange(count, device="cpu")


def _spread(first: int, end: int) -> Iterator[int]:
    """Yield every position, in an order that covers the whole evenly."""
    yield from (end - 1, first)
    stride = 1 << (end - first).bit_length()
    while stride > 1:
        yield from range(first + stride // 2, end, stride)
        stride //= 2


class Feed(Source):
    """The batches of a dataset with keys, in its sampler's order."""

    _data: Rows

    def __init__(self, rows: Rows, loader: Any, batches: Any) -> None:
        sampler = loader._index_sampler
        most = _MOST_ROWS // plain(getattr(sampler, "batch_size", None) or 1)
        with tape.paused():
            self._order = Order(batches._sampler_iter, rows, _length(sampler), most)
        super().__init__(rows, self._order.total)
        self._batches, self._dataset, self._is_batched = batches, loader.dataset, loader._auto_collation
        self._shuffler = _shuffler(sampler)
        self._measured: dict[int, Extent] = {}
        self._sized: dict[int, int] = {}  # their elements
        self._largest: dict[int, Any] = {}  # batches as they were measured: a row may be cropped at random
        self._read_until = 0
        self._mix: tuple[int, list[Any]] = 0, []  # to be served in place of the batch at this position, or a later one
        rows.has_shown_all |= rows.passes > 0 and rows.share >= _WHOLE_SHARE
        rows.longest = {key: size for key, size in rows.largest.items() if type(key[1]) is int and key[1] > 0}
        rows.passes += 1
        rows.rows = _length(loader.dataset)

    def _correct_total(self) -> int:
        if plain(self.total) != self._order.total:
            self.total = self._data.total = self._order.total
        return self._order.total

    def _rows(self, position: int) -> list[Any]:
        return list(self._order[position]) if self._is_batched else [self._order[position]]

    @relay
    def __next__(self) -> Any:
        self._order.come_to(plain(self.position))
        self._correct_total()
        if self.position >= self.total:
            raise StopIteration
        position, is_last = plain(self.position), self.position + 1 == self.total  # which may have fewer rows
        keys = self._order[position]
        if self._mix[1] and position >= self._mix[0]:
            keys, self._mix = keys if is_last else self._mix[1], (0, [])
        self._batches._sampler_iter = iter([keys if position in self._stops else self._data.in_place_of(keys)])
        with self._data.making():
            batch = next(self._batches)
        extent, measured = extents.of(batch), self._measured.get(position)
        if measured is not None and position in self._largest and extents.total(extent) < extents.total(measured):
            batch, extent = self._largest.pop(position), measured
        if position in self._stops and keys is self._order[position]:
            extent = (measured or {}) | extent  # with what was looked up for it
        if position in self._stops or Maxima(self._data.largest).add(position, extent):
            self._note_long_rows(position)
        self._data.rows_read += len(self._rows(position)) if measured is None else 0
        self._count(extent)
        if self._shuffler is not None and self._data.rows:
            share = (position + 1) * len(self._rows(0)) / self._data.rows
            self._data.share = 1 - math.exp(-share) if getattr(self._shuffler, "replacement", False) else share
        return batch

    def _note_long_rows(self, position: int) -> None:
        with contextlib.suppress(TypeError):  # a key that is a list
            self._data.long_rows = dict.fromkeys([*list(self._data.long_rows)[-512:], *self._rows(position)])

    def _find_stops(self, first: int, end: int, counters: Counters) -> set[int]:
        with self._data.reading():
            self._order.draw_ahead(end, counters)
            end = min(end, self._correct_total(), first + len(self._order), *self._order.failing)
            if end > max(first, self._read_until):
                self._read_ahead(max(first, self._read_until), end, counters)
                self._read_until = end
        maxima = self._data.maxima(self._phase, self._beats)
        for position in sorted(at for at in self._measured if first <= at < end):
            maxima.add(position, self._measured[position])
        self._data.rhythms.note(self._beats, is_shuffled=self._shuffler is not None)
        if not maxima.positions and not self._mix[1] and (at := self._place_for_a_mix(first, end)) is not None:
            self._mix = at, self._mixed(at)
        stops = maxima.positions | self._order.failing | {at for at in self._order.events if at >= first}
        return stops | ({max(self._mix[0], first)} if self._mix[1] else set())

    def _sizes(self) -> dict[int, int]:
        unsized = self._measured.keys() - self._sized.keys()
        self._sized |= {at: extents.elements(self._measured[at]) for at in unsized}
        return self._sized

    def sizes_ahead(self, count: int) -> list[int]:
        """Return the elements of the next batches. Those that were not read have 0."""
        sizes, first = self._sizes(), plain(self.position)
        return [sizes.get(position, 0) for position in range(first, first + count)]

    def _read_ahead(self, first: int, end: int, counters: Counters) -> None:
        rows, likely = self._data, [first + at for at in self._likely(first, end)]
        maxima = Maxima({})
        for position in (at for at in likely if at not in self._measured):
            self._measure(position, maxima, counters)
        if rows.has_shown_all and not rows.is_exact and any(map(rows.is_outgrown_by, self._measured.values())):
            rows.rows_read, rows.has_shown_all = len(self._measured) * len(self._rows(0)), False
        is_known = rows.is_exact or rows.rows_read >= (rows.rows or sources.UNKNOWN_TOTAL)
        budget_seconds = sources.LEAST_READING_SECONDS / 2 / rows.passes**2 if is_known else rows.budget_seconds
        if rows.is_summed and (rows.is_varied or rows.stored[0] is not None):
            budget_seconds = max(budget_seconds, _SAMPLE_SECONDS / rows.passes)
        started = sources.effort_seconds()
        for count, position in enumerate(_spread(first, end), 1):
            spent = sources.effort_seconds() - started
            is_hopeless = spent > _SAMPLE_SECONDS and spent / count * (end - first) > budget_seconds * 1.2
            if count > 1 and (spent > budget_seconds or is_hopeless):
                rows.is_sampled |= not is_known
                break
            if position not in self._measured:
                self._measure(position, maxima, counters)
            self._note_elements(position, self._measured[position])
        if rows.is_exact:
            rows.rows_read = rows.rows or 0

    def _measure(self, position: int, maxima: Maxima, counters: Counters) -> None:
        counters.set_for(position)
        try:
            with self._order.as_at(position):
                batch = self._batches._dataset_fetcher.fetch(self._order[position])
        except Exception:  # a broken row is the script's to meet
            self._measured[position] = _BROKEN
            return
        self._data.note(extent := extents.of(batch))
        self._data.rows_read += len(self._rows(position))
        self._measured[position] = extent
        if maxima.add(position, extent) and not any(getattr(part, "is_cuda", False) for part in _parts(batch)):
            self._largest = {at: self._largest.get(at, batch) for at in maxima.positions}

    def _likely(self, first: int, end: int) -> list[int]:
        """Return the batches that hold the most rows, the longest stored ones, or those that were longest before."""
        rows, batches = self._data, [self._rows(position) for position in range(first, end)]
        rows.stored = rows.stored or [lengths.stored(self._dataset)]
        found: list[int] = []
        if rows.stored[0] is not None:
            found, sizes = lengths.heaviest(rows.stored[0], batches, rows.held.batches if rows.held else 0)
            found += [at - first for at in self._beats.heaviest(first, sizes).values()]
        if rows.replay.knows(plain(self.total)):
            found += [
                at - first for at in self._beats.heaviest(first, rows.replay.elements(range(first, end))).values()
            ]
        if rows.is_varied and not rows.is_exact and rows.passes > 1:
            long_rows = set(self._extreme_rows())
            found += [at for at, batch in enumerate(batches) if long_rows and not long_rows.isdisjoint(batch)][:16]
        return [*found, max(range(len(batches)), key=lambda at: len(batches[at]))]

    def _extreme_rows(self) -> list[Any]:
        """Return the rows that are longest along some dimension, the largest first."""
        keys, maxima, stored = list(self._data.long_rows), Maxima({}), next(iter(self._data.stored), None)
        # They may fall to a pass that is skipped, or to a rank that is left out.
        if stored is not None and (self._data.is_wanted_whole or representatives.present()):
            rows = _drawable_rows(len(stored), self._shuffler)
            keys += rows[lengths.longest_rows(stored[rows])].tolist()
        sizes = []
        for at, key in enumerate(keys):
            maxima.add(at, extent := self._extent_of_row(key))
            sizes.append(extents.elements(extent))
        return [keys[at] for at in sorted(maxima.positions, key=lambda at: (-sizes[at], at))]

    def _extent_of_row(self, key: Any) -> Extent:
        with contextlib.suppress(Exception):
            return extents.of(self._batches._dataset_fetcher.fetch([key] if self._is_batched else key))
        return {}

    def _read_all_rows(self) -> None:
        """Nothing that is stored tells which are longest, and this pass draws only some."""
        rows, maxima = self._data, Maxima({})
        keys, deadline = _drawable_rows(rows.rows or 0, self._shuffler), sources.effort_seconds() + rows.budget_seconds
        places = itertools.takewhile(lambda _: sources.effort_seconds() < deadline, _spread(0, len(keys)))
        read = len([maxima.add(key, self._extent_of_row(key)) for key in (int(keys[at]) for at in places)])
        rows.rows_read, rows.has_read_all = max(rows.rows_read, read), True
        rows.long_rows |= dict.fromkeys(maxima.positions)

    def _place_for_a_mix(self, first: int, end: int) -> int | None:
        """Another shuffle may bring the longest rows together, and a batch is padded to all of them."""
        rows = self._data
        may_meet = (self._shuffler is not None and rows.passes > 1) or representatives.present()
        if (
            may_meet
            and self._is_batched
            and (rows.is_varied or rows.is_wanted_whole)
            and self._phase not in rows.mixed_in
        ):
            rows.mixed_in.add(self._phase)
            return first
        return rows.rhythms.place_for_the_longest(first, end) if self._is_batched else None

    def _mixed(self, position: int) -> list[Any]:
        rows, usual = self._data, self._rows(position)
        with rows.reading():
            if rows.is_wanted_whole and not rows.has_read_all and rows.stored[0] is None:
                self._read_all_rows()
            extreme = self._extreme_rows()
        return [*extreme, *(key for key in usual if key not in extreme)][: len(usual)]

    def longest_positions(self) -> list[int]:
        stops = self._find_stops(0, self.total, Counters())
        stops = {at for at in stops if self._measured.get(at, _BROKEN) is not _BROKEN}
        for position in stops:
            self._data.note_run(self._measured[position], None)
        return sorted(stops) if self._data.is_varied else []

    def row_lengths(self) -> RowLengths | None:
        sizes = {}
        with self._data.reading():
            self._order.draw_ahead(plain(self.total), Counters())
            usual = [key for at in range(0, len(self._order), len(self._order) // 16 + 1) for key in self._rows(at)[:4]]
            for key in (*usual, *self._data.long_rows):
                with contextlib.suppress(Exception):
                    sizes[int(key)] = extents.longest(self._dataset[key])
        if len(set(sizes.values())) < 2:
            return None
        row, others = max(sizes, key=sizes.__getitem__), sorted(sizes[key] for key in usual if key in sizes)
        return RowLengths(longest=sizes[row], longest_row=row, usual=others[len(others) * 9 // 10] if others else 0)


class Batches(Followed):
    """A DataLoader's iterator. Workers are left out: they would fetch ahead of the decision to skip."""

    def __init__(self, loaders: "Loaders", loader: Any, original: Any) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn  # they may count steps too
        self._loaders = loaders
        self._uncounted = loader if loader.num_workers else None
        alone = copy.copy(loader)
        vars(alone)["dataset"] = loaders.with_longest_rows(loader.dataset)
        batches = original(loader) if PLAN.full else workers.without_workers(alone)
        loaders.passes.append(rows := loaders.rows_of(loader.dataset))
        if PLAN.full or isinstance(loader.dataset, data.IterableDataset):
            self.source: Feed | Stream = Stream(rows, batches, _length(loader))
        else:
            self.source = Feed(rows, alone, batches)

    def __iter__(self) -> "Batches":
        return self

    @relay
    def __len__(self) -> int:
        if self.total is None:
            raise TypeError("this loader's data has no length")
        return self.total

    @property
    def total(self) -> int | None:
        return None if plain(self.source.total) == sources.UNKNOWN_TOTAL else int(plain(self.source.total))

    @relay
    def __next__(self) -> Any:
        self._loaders.note_fetch(self)
        with draws.left_alone():
            batch = next(self.source)
        batch = stretcher.stretch(batch, self.source.data)
        if self._uncounted is not None:
            # Each worker keeps batches ready. Its share of the parent's memory is not counted again.
            batch_bytes = sum(part.nbytes for part in _parts(batch) if isinstance(part, Tensor) and not part.is_sparse)
            ready = self._uncounted.num_workers * (self._uncounted.prefetch_factor + 1)
            ram.count(ready * batch_bytes, self, is_followed=False)
            self._uncounted = None
        timeline.at_batch(plain(self.source.position), self.total)
        timeline.at_probe(self.source.is_probing or self.source.data.is_at_outlier)
        return batch


class Loaders:
    def __init__(self) -> None:
        self.fetches = 0
        self.passes: list[Rows] = []
        self._latest: weakref.ref[Batches] | None = None
        self._rows: dict[object, Rows] = {}
        self._by_origin: dict[object, Rows] = {}  # the latest, by its type and the lines that iterate it
        self._subsets: dict[object, set[object]] = collections.defaultdict(set)  # by their dataset and their length

    @property
    def latest(self) -> Batches | None:
        return self._latest() if self._latest else None

    def note_fetch(self, batches: Batches) -> None:
        """A loop that another thread fetches for is read as a stream, whenever that thread happens to run."""
        self.fetches += user_code.is_in_the_scripts_thread()
        self._latest = weakref.ref(batches)

    def rows_of(self, dataset: Any) -> Rows:
        key = attributes(dataset).get("_fingerprint") or id(dataset)  # Trainer makes its Arrow datasets anew each time
        if key not in self._rows or self._rows[key].rows not in (None, _length(dataset)):
            rows, origin = Rows(dataset), (type(dataset), tuple(frame.f_lineno for frame in user_code.frames()))
            rows.before = self._by_origin.get(origin)
            rows.replay = (rows.before or rows).replay
            rows.total = (rows.before or rows).total  # a guess, for a stream that each epoch makes anew
            rows.batches_run = rows.before.batches_run if rows.before and rows.before.is_another_shard else 0
            self._rows[key] = self._by_origin[origin] = rows
            with contextlib.suppress(TypeError):  # a list cannot say when it goes
                weakref.finalize(dataset, self._rows.pop, id(dataset), None)
        return self._rows[key]

    def longest_rows_made(self, dataset: Any) -> list[int]:
        """Of a dataset that the script indexes itself, and that makes its rows on demand."""
        if not (rows := self.rows_of(dataset)).passes:
            loader = data.DataLoader(dataset, None, collate_fn=lambda row: row, generator=torch.Generator("cpu"))
            rows.longest_made = Feed(rows, loader, workers.without_workers(loader)).longest_positions()
        return list(rows.longest_made)

    def with_longest_rows(self, subset: Any) -> Any:
        """If each epoch makes another subset of one dataset, those that are skipped may have any of its rows."""
        if type(subset) is not data.Subset or PLAN.full or not tape.turn:
            return subset
        earlier = self._subsets[id(subset.dataset), len(subset)]
        earlier.add(tuple(map(int, subset.indices[:16])))
        if len(earlier) < _FEWEST_SUBSETS:
            return subset
        return data.Subset(subset.dataset, [*self._longest_stored(subset), *map(int, subset.indices)][: len(subset)])

    def _longest_stored(self, subset: Any) -> list[int]:
        """Of its whole dataset."""
        whole = self.rows_of(subset.dataset)
        whole.stored = whole.stored or [lengths.stored(subset.dataset)]
        return lengths.longest_rows(whole.stored[0])

    def _make_subset(self, original: Any, subset: Any, dataset: Any, indices: Any) -> None:
        """Rows that are picked by a score, as the hardest or the least certain are, may be the longest."""
        original(subset, dataset, indices)
        if unknown_flow.is_given_one(sys._getframe(2)) and (longest := self._longest_stored(subset)):
            rows = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            if lacking := [row for row in longest if row not in rows]:
                subset.indices = [*lacking, *rows][: len(rows)]
                channel.caveat(f"The rows at {user_code.place()} are picked by a score. The longest were among them.")

    def needs_another_pass(self, passes: range, repeats: int) -> bool:
        """Before so many repeats of these passes are skipped. Those would draw rows that no pass has come to."""
        repeated = self.passes[passes.start : passes.stop]
        partial = [rows for rows in repeated if rows.share < _WHOLE_SHARE]
        partial = [rows for rows in partial if rows.share * repeats > 1 - _WHOLE_SHARE and not rows.is_wanted_whole]
        for rows in partial:
            rows.is_wanted_whole = any(each is not None or not rows.is_exact for each in rows.stored)
            rows.mixed_in = set()
            rows.is_sampled |= not rows.is_exact
        return any(
            [
                *(rows.is_wanted_whole for rows in partial),
                *(rows.rhythms.await_the_longest(repeats) for rows in repeated if not rows.replay.is_used),
            ]
        )

    def shards(self, passes: range) -> list[Rows]:
        return [rows for rows in self.passes[passes.start : passes.stop] if rows.passes <= 1 and rows.is_another_shard]

    def row_lengths(self) -> RowLengths | None:
        """Return how the longest row of the data in use compares with the others."""
        source = getattr(self.latest, "source", None)
        return source.row_lengths() if isinstance(source, Feed) else None

    def install(self) -> None:
        workers.install()
        around(data.Subset, "__init__")(self._make_subset)

        @around(dataloader.DataLoader, "__iter__")
        def start(original: Any, loader: Any) -> Any:
            is_original = type(loader)._get_iterator is dataloader.DataLoader._get_iterator
            is_ours = is_original and _utils.worker.get_worker_info() is None
            return Batches(self, loader, original) if is_ours else original(loader)


loaders = Loaders()


def _parts(batch: Any) -> list[Any]:
    return list(tree_leaves(dict(batch) if hasattr(type(batch), "keys") and hasattr(type(batch), "items") else batch))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
