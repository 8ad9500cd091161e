"""Hand compiled code plain numbers. Dynamo takes a traced one for a constant, and would compile anew in every step."""

import sys
from typing import Any

import torch

from oomless.child.fastforward.state import Kind, Names, Snapshot
from oomless.child.fastforward.traced import Traced, plain, tape
from oomless.runtime.hooks.patching import around


def install(dynamo: Any) -> None:
    has_met_one = False  # few scripts pass a counter in, and looking for them takes time

    @around(dynamo.variables.builder.VariableBuilder, "_wrap")
    def wrap(original: Any, builder: Any, value: Any) -> Any:
        nonlocal has_met_one
        has_met_one |= issubclass(type(value), Traced)
        return original(builder, value)

    @around(dynamo.eval_frame, "_callback_from_stance")
    def enter(original: Any, callback: Any) -> Any:
        """Its caller holds the compiled function and the arguments."""
        if has_met_one and callback and tape.turn:
            snapshot = Snapshot(Names(), set(), {})
            snapshot.add("call", sys._getframe(2))
            for reading in snapshot.readings.values():
                if reading.kind is Kind.NUMBER and reading.place is not None and isinstance(reading.value, Traced):
                    reading.place.write(plain(reading.value))
        return original(callback)

    around(torch, "_as_tensor_fullprec")(lambda original, number: original(plain(number)))  # it asks the exact type
