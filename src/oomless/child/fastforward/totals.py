"""Tensors that each step builds on, as a running total of losses or a recurrent state. They keep all those graphs.

Such a graph counts as a list, to which each step adds what it has saved for the backward pass.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from oomless.child.fastforward import graphs
from oomless.child.fastforward.state import Kind, Names, Reading
from oomless.child.script import syntax

_TERMS = ("terms",)  # the key of their count, in the tensor's name


class Term(NamedTuple):
    blocks: dict[int, int]  # sizes by address
    largest: "weakref.ref[Any]"  # of their storages


class Terms(list[Term]):
    """A jump repeats the latest. It can take none away."""


class _Total:
    def __init__(self) -> None:
        self.terms = Terms()
        self.has_grown = False  # ever, from one head to another
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()  # storages. Weights stand in every step's graph.

    def follow(self, tensor: Tensor | None) -> None:
        """At a head. What two totals share, as the states of an LSTM do, counts for the first."""
        storages, is_continued = graphs.newly_saved(tensor, self) if tensor is not None else ([], False)
        if not is_continued:
            self.terms = Terms()
        elif self.terms and self.terms[0].largest() is None:  # a backward pass has freed them
            self.terms = Terms(term for term in self.terms if term.largest() is not None)
        if new := [each for each in storages if each not in self._known and each not in graphs.claimed]:
            self.has_grown |= bool(self.terms)
            self.terms.append(Term(graphs.blocks_of(new), weakref.ref(max(new, key=lambda each: each.nbytes()))))
            graphs.claimed.update(new if self.has_grown else ())
        self._known.update(storages)


class Totals:
    def __init__(self, names: Names) -> None:
        self._names, self._all = names, dict[int, _Total]()

    def add_to(self, readings: dict[int, Reading], attached: dict[int, Tensor]) -> None:
        """`attached` has the tensors in reach that have a graph."""
        for name in attached:
            if name not in self._all and syntax.is_named(self._names.keys(name)[-2:]):
                self._all[name] = _Total()
        for name, total in self._all.items():
            total.follow(attached.get(name))
            if total.has_grown:
                readings[self._names.of(name, _TERMS)] = Reading(Kind.LENGTH, len(total.terms), None, total.terms)
