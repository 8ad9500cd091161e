"""The script's pauses, and its timers in other threads or by a signal. They run on the loop's clock too."""

import collections
import signal
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

from oomless.child.fastforward.clock import clock, monotonic
from oomless.child.fastforward.traced import site_of, tape
from oomless.child.script import user_code
from oomless.runtime.hooks.patching import around, relay

_SHORTEST_SECONDS = 0.5  # a shorter pause of a thread is part of its work
_MOST_SETTINGS = 8  # of one timer. After those it keeps the real time, or a monitor would stop every jump.
_POLL_SECONDS, _ANSWER_SECONDS = 0.005, 0.2
_sleep, _wait = time.sleep, threading.Event.wait


class Timers:
    def __init__(self) -> None:
        self.events: weakref.WeakSet[threading.Event] = weakref.WeakSet()  # that the script's `Timer`s wait on
        self._due: dict[threading.Thread | None, float] = {}  # on the loop's clock. None is the signal.
        self._settings: collections.Counter[Hashable] = collections.Counter()

    @property
    def next_due(self) -> float | None:
        return min(self._due.copy().values(), default=None)

    def ring(self) -> None:
        """Let each that is due do its work before the script goes on."""
        for thread in [thread for thread, due in self._due.copy().items() if due <= clock.now()]:
            self._due.pop(thread, None)
            deadline = monotonic() + _ANSWER_SECONDS
            while thread and thread.is_alive() and thread not in self._due and monotonic() < deadline:
                _sleep(_POLL_SECONDS)
            if thread is None and callable(signal.getsignal(signal.SIGALRM)):
                signal.setitimer(signal.ITIMER_REAL, *[signal.getitimer(signal.ITIMER_REAL)[1]] * 2)
                signal.raise_signal(signal.SIGALRM)

    def _set(self, thread: threading.Thread | None, site: Hashable, seconds: float) -> bool:
        self._due.pop(thread, None)
        self._settings[site] += 1
        if is_set := seconds >= _SHORTEST_SECONDS and self._settings[site] <= _MOST_SETTINGS:
            self._due[thread] = clock.now() + seconds
        return is_set

    def _wait_in_a_thread(self, event: threading.Event, site: Hashable, seconds: float) -> bool:
        thread, end = threading.current_thread(), monotonic() + seconds
        if not self._set(thread, site, seconds):
            return _wait(event, seconds)
        while thread in self._due and monotonic() < end and not _wait(event, _POLL_SECONDS):
            pass
        self._due.pop(thread, None)
        return event.is_set()

    @relay
    def sleep(self, seconds: float) -> None:
        """A step's first pause only moves the clock. Any other may be a wait for something."""
        is_users = user_code.is_users(frame := sys._getframe(1)) and seconds > 0
        if is_users and not user_code.is_in_the_scripts_thread():
            self._wait_in_a_thread(threading.Event(), site_of(frame), seconds)
        elif is_users and tape.turn and not clock.slept_seconds:
            clock.slept_seconds = float(seconds)
        else:
            _sleep(seconds)

    def install(self) -> None:
        time.sleep = self.sleep  # type: ignore[assignment]

        @around(threading.Event, "wait")
        def wait(original: Any, event: threading.Event, timeout: float | None = None) -> Any:
            is_users = timeout and (user_code.is_users(frame := sys._getframe(2)) or event in self.events)
            if not timeout or not is_users or user_code.is_in_the_scripts_thread():
                return original(event, timeout)
            return self._wait_in_a_thread(event, site_of(frame), timeout)

        def set_signal(original: Any, *args: Any) -> Any:
            former = original(*args)
            if self._settings[None] or user_code.is_users(sys._getframe(2)):
                self._set(None, None, signal.getitimer(signal.ITIMER_REAL)[0])
            return former

        for name in ("alarm", "setitimer"):
            around(signal, name)(set_signal)


timers = Timers()
