"""`oomless.check`: the command as a function, for a user's own tests and notebooks.

A rehearsed script may import this too, so what needs our own dependencies, or Linux, is imported when it is called.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Context
from pathlib import Path
from typing import Any

from oomless.common.errors import OomlessError
from oomless.common.units import GIB, MIB, size
from oomless.host.request.request import TIME_LIMIT_SECONDS
from oomless.protocol import variables
from oomless.records import as_json
from oomless.records.report import Report

File = str | os.PathLike[str]
Word = File | int | float


class CheckReport(Report):
    """A report that is true only if the run fits: `assert oomless.check(...)` must not pass whatever the verdict."""

    def __bool__(self) -> bool:
        return self.fits

    def __str__(self) -> str:
        from oomless.host.render import notebook

        traceback = f"{self.error.traceback.strip() or self.error.message}\n\n" if self.error else ""
        return traceback + notebook.as_text(self)

    def __repr__(self) -> str:
        """Short, since pytest cuts the middle out of a long one."""
        from oomless.host.render import terminal

        why = self.error.message if self.error else self.reason or next((f.cause for f in self.findings), None)
        return f"<{terminal.headline(self).plain}{f' [{why}]' if why else ''}>"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """IPython would take this class's own __repr__ before an inherited one."""
        printer.text(str(self))

    def assert_fits(self) -> None:
        """Fails with the whole report."""
        __tracebackhide__ = True  # so that pytest shows the caller's line
        if not self.fits:
            raise AssertionError(str(self))

    def as_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return as_json.as_dict(self)


def is_rehearsal() -> bool:
    """Whether this process runs on the virtual GPU."""
    return variables.EVENTS in os.environ


def _word(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (str, int, float)):
        return str(value)
    raise OomlessError(f"The target takes texts, paths and numbers, not {value!r}. Give a list of arguments as args=.")


def _count(value: Any, name: str) -> Any:
    if value is not None and (type(value) is not int or value < 1):
        raise OomlessError(f"{name} takes a whole number from 1, not {value!r}.")
    return value


def _size(value: str | int, name: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is not int or (value and value < MIB):
        raise OomlessError(f"{name} takes a number of bytes, or a text with its unit such as '16GiB', not {value!r}.")
    return f"{Context(prec=60).divide(value, GIB):f}GiB"  # exact


def _setting(key: str, value: object) -> object:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    raise OomlessError(f"The setting {key} takes a number, a truth, None, a text or a list of texts, not {value!r}.")


def check(
    *target: Word,
    args: Iterable[Word] = (),
    gpu: str | int | None = None,
    gpus: int = 1,
    ranks: str = "auto",
    occupied: str | int = 0,
    ram: str | int | None = None,
    full: bool = False,
    guard: bool = False,
    settings: Mapping[str, object] | None = None,
    model: File | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    python: File | None = None,
    json: File | None = None,
    html: File | None = None,
    snapshot: File | None = None,
    log: File | None = None,
    timeout: float = TIME_LIMIT_SECONDS,
    verify: bool = True,
    sandbox: str = "auto",
    allow_hosts: Iterable[str] = (),
) -> CheckReport:
    """Rehearse a training script on a virtual GPU, in a process of its own, and return the report.

        oomless.check("train.py", "--epochs", 3, gpu="t4").assert_fits()

    `target`, followed by `args`, is what the command takes: a script or notebook, "-m" and a module, or "--" and a
    command. The keywords are the command's options, and `settings` is its --set. A size is a text or a number of bytes.

    Raises OomlessError for a usage error. A script that fails or runs out of memory gets a report that says so.
    """
    if is_rehearsal():
        raise OomlessError(
            "The rehearsed script calls oomless.check, and would check itself without end. "
            "Put that call under `if not oomless.is_rehearsal():`."
        )
    from oomless.host.request import call
    from oomless.host.run import environment

    environment.require_platform()
    from oomless.host.busy_card import against_the_card_now
    from oomless.host.check import check as run_check
    from oomless.host.cli import output

    if isinstance(args, (str, bytes, Mapping)):
        raise OomlessError(f"args takes a list, such as ['--epochs', 3], not {args!r}.")
    if not isinstance(settings, Mapping | None):
        raise OomlessError(f"settings takes a dict, such as {{'bf16': True}}, not {settings!r}.")
    if not isinstance(timeout, (int, float)) or not timeout >= 1:
        raise OomlessError(f"timeout takes a number of seconds from 1, not {timeout!r}.")
    named = {"--json": json, "--log": log, "--html": html, "--snapshot": snapshot}
    files = {flag: None if name is None else Path(name) for flag, name in named.items()}
    words, hub_id = [_word(word) for word in (*target, *args)], None if model is None else _word(model)
    request = call.request_for(
        call.target_of(words, hub_id, _count(batch_size, "batch_size"), _count(length, "length")),
        gpu=None if gpu is None else _size(gpu, "gpu"),
        gpus=_count(gpus, "gpus"),
        ranks=ranks,
        occupied=_size(occupied, "occupied"),
        ram=None if ram is None else _size(ram, "ram"),
        full=full,
        guard=guard,
        settings={key: _setting(key, value) for key, value in (settings or {}).items()},
        python=None if python is None else os.fspath(python),
        log=files["--log"],
        timeout=timeout,
        sandbox=sandbox,
        allow_hosts=[allow_hosts] if isinstance(allow_hosts, str) else allow_hosts,
    )
    card = replace(request.card, name=f"{size(gpu)} card") if isinstance(gpu, int) else request.card
    request = replace(request, card=card, keeps_history=html is not None or snapshot is not None)
    output.require_outputs(files, request.target.words)
    with output.reporting_any_ending(request.gpu, files["--json"]):
        report = run_check(request, verify=verify)
        output.require_log_was_written(files["--log"], report)
    report = against_the_card_now(report, is_named=gpu is not None)
    output.write_json(report, files["--json"])
    output.tell(output.write_pictures(report, files["--html"], files["--snapshot"]))
    return CheckReport(**vars(report))
