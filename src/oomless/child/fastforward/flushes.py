"""Rules for the blocks of a step that empties a list or makes it anew. What it frees goes with the list's length."""

import statistics

from oomless.child.fastforward.paths import Path
from oomless.child.fastforward.state import Kind


class Flushes:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks  # the variable that counts those in use on the card
        self._item_blocks: dict[int, int] = {}  # that the latest step which added to a container kept for each item

    def note(self, path: Path) -> None:
        """After its latest run."""
        run = path.runs[-1]
        grown = ((name, change.stride) for name, change in run.changes.items() if change.kind is Kind.LENGTH)
        self._item_blocks |= {name: max(run.kept_blocks // count, 1) for name, count in grown if count > 0}
        if more := self._for_cuts(path) or self._for_any_length(path):
            path.formulas[self._blocks], path.kept_after = f"v[{self._blocks}] + {more}", {}

    def _for_cuts(self, path: Path) -> str | None:
        """Of banks that it cuts to one length."""
        changes, formulas = path.runs[-1].changes, path.formulas
        cuts = [name for name in self._item_blocks.keys() & changes if formulas.get(name) == repr(changes[name].after)]
        if not cuts or not (runs := [run for run in path.runs if all(run.stride(name) < 0 for name in cuts)]):
            return None
        # Right after a jump, a bank's items have no blocks yet.
        run = max(runs, key=lambda run: run.kept_blocks / sum(run.stride(name) for name in cuts))
        left, terms = run.kept_blocks, ""
        for name in sorted(cuts, key=run.stride):
            if (each := min(round(left / run.stride(name)), self._item_blocks[name])) > 0:
                left -= each * run.stride(name)
                terms += f" + {each} * ({changes[name].after} - v[{name}])"
        return f"{left}{terms}" if terms else None

    def _for_any_length(self, path: Path) -> str | None:
        """Of a list that it leaves now longer and now shorter, as of a game's moves: only what it keeps beside that."""
        replaced = {name for run in path.runs for name, change in run.changes.items() if change.is_replaced}
        for name in replaced & self._item_blocks.keys() - path.formulas.keys():
            strides = [(run.stride(name), run.kept_blocks) for run in path.runs]
            widest, its_blocks = max(strides, key=lambda each: abs(each[0]))
            if min(strides)[0] < 0 < max(strides)[0] and (each := round(its_blocks / widest)) > 0:
                return str(statistics.median_high(blocks - each * stride for stride, blocks in strides))
        return None
