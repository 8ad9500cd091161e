"""The loops that a running frame is in, and the iterators of its `for` statements, in any code: a library's too.

CPython keeps those iterators on the frame's value stack, which Python cannot reach. Its place in memory is found by
trial, once, so an interpreter with another layout only loses the fast-forward.
"""

import bisect
import collections
import ctypes
import dis
import functools
import sys
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_LEAVES = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


@dataclass(frozen=True)
class Statement:
    """A loop in a code object."""

    offset: int  # of its head
    slot: int | None  # of a `for` statement's iterator, on the value stack
    collects: bool = False  # a comprehension, whose result lies in the slot below


class _Layout:
    def __init__(self, code: CodeType) -> None:
        self.instructions = {each.offset: each for each in dis.get_instructions(code)}
        self.offsets = list(self.instructions)
        self.fors: dict[int, tuple[Statement, ...]] = {}  # by offset: those whose iterator is on the stack
        self._sources: dict[int, list[int]] = collections.defaultdict(list)  # by offset: those that may run before it
        self._in_handlers: set[int] = set()  # the offsets that only an exception leads to
        self._follow(code)
        self.collecting = {
            loops[-1]
            for offset, loops in self.fors.items()
            if loops and self.instructions[offset].opname in ("LIST_APPEND", "MAP_ADD")
            if self.instructions[offset].arg == 2
        }
        self.whiles = self._whiles()

    def _follow(self, code: CodeType) -> None:
        """Work out the depth of the stack at each instruction, as the compiler did."""
        handlers = getattr(dis.Bytecode(code), "exception_entries", ())
        following = dict(zip(self.offsets, self.offsets[1:], strict=False))
        waiting: list[tuple[int, int, int, tuple[Statement, ...]]] = [(0, 0, 0, ())]
        raised, has_raised = waiting[:0], False
        while waiting or raised:
            has_raised |= not waiting
            source, offset, depth, loops = (waiting or raised).pop()
            self._sources[offset].append(source)
            if offset in self.fors:
                continue
            self._in_handlers.update([offset] if has_raised else [])
            instruction = self.instructions[offset]
            name, effect = instruction.opname, functools.partial(dis.stack_effect, instruction.opcode, instruction.arg)
            moved = (instruction.arg or 0) if name in ("SWAP", "ROT_N") else _ROTATIONS.get(name, 0)
            loops = self.fors[offset] = tuple(loop for loop in loops if (loop.slot or 0) < depth - moved)
            for entry in handlers:
                if entry.start <= offset < entry.end:
                    kept = tuple(loop for loop in loops if (loop.slot or 0) < entry.depth)
                    raised.append((offset, entry.target, entry.depth + 1 + entry.lasti, kept))
            if instruction.opcode in _JUMPS:
                waiting.append((offset, instruction.argval, depth + effect(jump=True), loops))
            if name not in _LEAVES and not name.startswith(_ALWAYS_JUMPS) and offset in following:
                inner = (Statement(offset, depth - 1),) if name == "FOR_ITER" else ()
                depth = {"RETURN_GENERATOR": 1, "GEN_START": 0}.get(name, depth + effect(jump=False))
                waiting.append((offset, following[offset], depth, loops + inner))

    def _whiles(self) -> list[tuple[int, set[int], int]]:
        """Return the head of each `while` loop, the offsets in it, and how many `for` loops are around it.

        Python may put a handler at the end of the code, so a jump backward need not close a loop.
        """
        loops: list[tuple[int, set[int], int]] = []
        for offset, jump in self.instructions.items():
            if jump.opcode not in _JUMPS or jump.argval > offset or offset not in self.fors:
                continue
            later = (self.instructions[at].opname for at in self.offsets if at >= jump.argval)
            if next(name for name in later if name != "EXTENDED_ARG") in ("FOR_ITER", "SEND"):
                continue
            head, depth = jump.argval, len(self.fors[jump.argval])
            if 0 in (body := self._leading_to(offset, head)) and head:
                continue
            # A `continue` and the end of the body jump to different places, in one loop.
            joined = [loop for loop in loops if loop[2] == depth and not loop[1].isdisjoint(body)]
            loops = [loop for loop in loops if loop not in joined]
            body = body.union(range(head, max(body - self._in_handlers, default=head)), *(loop[1] for loop in joined))
            loops.append((min([head, *(loop[0] for loop in joined)]), body, depth))
        return loops

    def _leading_to(self, end: int, head: int) -> set[int]:
        """Return the offsets from which the end can be reached without passing the head."""
        found, waiting = {head}, [end]
        while waiting:
            if (offset := waiting.pop()) not in found:
                found.add(offset)
                waiting += self._sources[offset]
        return found


_layouts: dict[int, tuple[CodeType, _Layout]] = {}  # by id: code objects compare by content, which is slow


def _at(frame: FrameType) -> tuple[_Layout, int]:
    code = frame.f_code
    if id(code) not in _layouts:
        _layouts[id(code)] = code, _Layout(code)
    layout = _layouts[id(code)][1]
    return layout, layout.offsets[bisect.bisect_right(layout.offsets, max(frame.f_lasti, 0)) - 1]


def loops_around(frame: FrameType) -> list[Statement]:
    """Return the loops whose body this frame is running, from the outermost in."""
    layout, offset = _at(frame)
    fors = layout.fors.get(offset, ()) if _variables_offset() else ()
    loops = [Statement(loop.offset, loop.slot, loop in layout.collecting) for loop in fors]
    for head, body, depth in sorted(layout.whiles, key=lambda loop: -loop[2]):
        if offset in body:
            loops.insert(depth, Statement(head, None))
    return loops


def fetching(frame: FrameType) -> Statement | None:
    """Return the `for` statement that is waiting for its next item."""
    layout, offset = _at(frame)
    following = layout.offsets[min(bisect.bisect_right(layout.offsets, offset), len(layout.offsets) - 1)]
    loop = next((each for each in layout.fors.get(following, ()) if each.offset == offset), None)
    return Statement(offset, loop.slot, loop in layout.collecting) if loop and _variables_offset() else None


def _words(frame: FrameType) -> Any:
    address = id(frame)
    if sys.version_info >= (3, 11):  # the frame object only points to the interpreter's own
        address = ctypes.c_size_t.from_address(address + object.__basicsize__ + _WORD_BYTES).value
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_size_t))


@functools.cache
def _variables_offset() -> int | None:
    """Return how many words into a frame its variables begin. The stack follows them."""

    def probe(iterator: Any) -> int | None:
        for _ in iterator:
            words = _words(sys._getframe())
            at = 0
            while at < 48 and words[at] & ~3 != id(iterator):
                at += 1
            return at if words[at + sys._getframe().f_code.co_nlocals] == id(iterator) else None
        return None

    return probe(iter([None])) if sys.implementation.name == "cpython" else None


def _index(frame: FrameType, slot: int) -> int:
    code = frame.f_code
    cells = code.co_cellvars if sys.version_info < (3, 11) else set(code.co_cellvars) - set(code.co_varnames)
    return (_variables_offset() or 0) + code.co_nlocals + len(cells) + len(code.co_freevars) + slot


def read(frame: FrameType, slot: int) -> Any:
    """Return what lies in a slot that `loops_around` has just named."""
    return ctypes.cast(_words(frame)[_index(frame, slot)] & ~3, ctypes.py_object).value


def replace(frame: FrameType, slot: int, iterator: object) -> None:
    """Make a `for` statement go on with another iterator."""
    former = read(frame, slot)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(iterator))
    _words(frame)[_index(frame, slot)] = id(iterator)
    release = functools.partial(ctypes.pythonapi.Py_DecRef, ctypes.py_object(former))
    if (waiting := fetching(frame)) and waiting.slot == slot:
        # If the former has no next item, CPython releases that one and never the new.
        weakref.finalize(iterator, release).atexit = False
    else:
        release()


def field(iterator: object, number: int) -> ctypes.c_ssize_t:
    """Return a field of a built-in iterator, such as the count of `enumerate`, which Python cannot set."""
    return ctypes.c_ssize_t.from_address(id(iterator) + object.__basicsize__ + number * _WORD_BYTES)
