"""Hand compiled code plain numbers. Dynamo takes a traced one for a constant, and would compile anew in every step."""

import sys
from types import FrameType
from typing import Any

import torch

from oomless.child.fastforward.snapshot import Globals, Snapshot
from oomless.child.fastforward.state import Names, Reading
from oomless.child.fastforward.traced import Traced, plain, tape
from oomless.child.script import user_code
from oomless.runtime.hooks.patching import around

_ENTRY = "compile_wrapper"  # Dynamo's function that holds a compiled one, and the arguments of its call


def _traced_in_reach(frame: FrameType, names: Names) -> dict[int, Reading]:
    snapshot = Snapshot(names, set(), {})
    snapshot.add("call", frame)
    for caller in user_code.frames():
        snapshot.add(caller.f_code.co_filename, Globals(caller.f_globals))
    return {name: reading for name, reading in snapshot.readings.items() if isinstance(reading.value, Traced)}


def _make_plain(readings: dict[int, Reading], chosen: set[int]) -> None:
    for name in chosen & readings.keys():
        if (place := readings[name].place) is not None:
            place.write(plain(readings[name].value))


def install(dynamo: Any) -> None:
    names, met = Names(), set[int]()  # the attributes and globals in which Dynamo has found a traced number

    @around(dynamo.variables.builder.VariableBuilder, "_wrap")
    def wrap(original: Any, builder: Any, value: Any) -> Any:
        if issubclass(type(value), Traced):
            for frame in (frame for frame in user_code.stack() if frame.f_code.co_name == _ENTRY):
                readings = _traced_in_reach(frame, names)
                met.update(name for name, reading in readings.items() if reading.value is value)
                _make_plain(readings, met)
        return original(builder, plain(value))

    @around(dynamo.eval_frame, "_callback_from_stance")
    def enter(original: Any, callback: Any) -> Any:
        if tape.turn and (frame := sys._getframe(2)).f_code.co_name == _ENTRY:
            with user_code.variables(frame) as own:
                args, kwargs = tuple(map(plain, own["args"])), own["kwargs"]
            user_code.assign(frame, "args", args)
            kwargs.update({name: plain(value) for name, value in kwargs.items()})
            if met:
                _make_plain(_traced_in_reach(frame, names), met)
        return original(callback)

    around(torch, "_as_tensor_fullprec")(lambda original, number: original(plain(number)))  # it asks the exact type
