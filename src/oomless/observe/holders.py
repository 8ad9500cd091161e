"""Which of the user's variables hold memory on the card, and on which line each is filled."""

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from oomless.observe import inventory, user_code
from oomless.observe.loops import scope, syntax

_MOST = 6


def _assigned_line(tree: ast.Module, name: str, before: int) -> int | None:
    lines = [
        n.lineno for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)
    ]
    return max((line for line in lines if line <= before), default=min(lines, default=None))


def _accumulating_lines(frame: FrameType) -> dict[str, int]:
    """Places that a loop builds up: those of the loops that are running, and of any that this file has run before."""
    tree = user_code.trees[frame.f_code.co_filename]
    loops = [node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While))]
    lines: dict[str, int] = {}
    for loop in [*loops, *reversed(syntax.loops_around(frame.f_code.co_filename, frame.f_lineno))]:
        # One that each iteration sets afresh, like `x = x.cuda()` under `for x in …`, builds up nothing.
        fresh = {ast.unparse(node) for node in ast.walk(loop.target)} if isinstance(loop, ast.For) else set()
        built = syntax.accumulations(
            syntax.reach(loop, tree) if frame.f_code.co_name == "<module>" else list(ast.walk(loop))
        )
        lines |= {ast.unparse(place): node.lineno for place, node in built if ast.unparse(place) not in fresh}  # type: ignore[attr-defined]
    return lines


def _graph_nodes(tensors: list[torch.Tensor], most: int = 100_000) -> int:
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    while waiting and len(seen) < most:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(seen)


def _describe(frame: FrameType, idle: list[Any]) -> Iterator[dict[str, Any]]:
    filename = frame.f_code.co_filename
    accumulating = _accumulating_lines(frame)
    with user_code.variables(frame) as own:
        names = {**frame.f_globals, **own}
    for place in {*names, *accumulating}:
        value = scope.read(place, names) if place.isidentifier() or place in accumulating else None
        parts = [getattr(value, "model", None), value] if type(value).__name__.endswith("Trainer") else [value]
        parts = [p for part in parts for p in (part[:50] if isinstance(part, (list, tuple)) else [part])]
        is_idle_model = any(part is model for part in parts for model in idle)
        tensors = list(inventory.tensors_in(value, depth=6))
        if not tensors and not is_idle_model:
            continue
        line = accumulating.get(place) or _assigned_line(user_code.trees[filename], place, frame.f_lineno)
        blocks = {inventory.block_of(tensor): tensor.nbytes for tensor in tensors}
        yield {
            "name": place,
            "site": user_code.site(filename, line) if line else None,
            "size_bytes": sum(blocks.values()),
            "graph_nodes": _graph_nodes(tensors),
            "accumulates": place in accumulating,
            "is_idle_model": is_idle_model,
            "is_checkpoint": any(tensor in inventory.checkpoint_tensors for tensor in tensors),
        }


def find() -> list[dict[str, Any]]:
    idle = inventory.idle_models()
    found = {holder["name"]: holder for frame in reversed(user_code.frames()) for holder in _describe(frame, idle)}
    largest = sorted(found.values(), key=lambda holder: -holder["size_bytes"])
    return [
        h for at, h in enumerate(largest) if at < _MOST or h["accumulates"] or h["is_idle_model"] or h["is_checkpoint"]
    ]
