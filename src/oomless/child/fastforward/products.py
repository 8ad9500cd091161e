"""Each of the sizes that follow counters in a step may have had its largest value, but not along with the others.

So their products count as sizes too, and the step with the largest is run.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping

from oomless.child.fastforward.traced import Site

MOST_FACTORS = 4
_COMES_BACK = re.compile(r" % | & |sin\b|cos\b|entry\(")

Product = tuple[Site, ...]


def among(factors: Mapping[Site, str]) -> Iterable[Product]:
    """Of these formulas. Sizes that only rise or fall are met at one end, or where one of them changes."""
    cyclic = {site for site, formula in factors.items() if _COMES_BACK.search(formula)}
    pairs = itertools.combinations(factors, 2) if len(factors) <= MOST_FACTORS else ()
    return {each for each in (*pairs, tuple(factors)) if len(each) > 1 and not cyclic.isdisjoint(each)}


def goes_round(formula: str) -> bool:
    return " % " in formula


def formula(factors: Collection[str]) -> str:
    return " * ".join(f"factor({each})" for each in factors)


def factor(size: float) -> float:
    return float(max(size, 1))


def value(sizes: Iterable[float]) -> float:
    return math.prod(map(factor, sizes))
