"""Recorded rehearsals, as they were and with one thing changed, replayed through the verdict."""

import json
from dataclasses import replace

import pytest
from recording import replayed, request
from schemas import validated

from oomless.common.errors import OomlessError
from oomless.host.analysis.verdict import judge
from oomless.host.gpus import find_card
from oomless.protocol.events.base import decode, encode
from oomless.protocol.events.memory import OutOfMemory, Summary
from oomless.protocol.events.process import (
    Doubt,
    EstimatedWorkspace,
    LoadingRace,
    MissedPatch,
    OwnFault,
    RoutedToExperts,
    Unmodelled,
    UsageError,
)
from oomless.records import as_json

MISSED = MissedPatch(library="torch", version="9.9", name="torch.gone")


def judged(name, *more, **options):
    transcript = replayed(name)
    transcript.events += more
    return judge(request(**options), transcript)


@pytest.mark.parametrize(
    ("name", "verdict"), [("fits", "fits"), ("runs_out", "out_of_memory"), ("catches", "tight"), ("crashes", "error")]
)
def test_recording_gets_its_verdict(name, verdict):
    assert validated(as_json.render(judged(name)))["verdict"] == verdict


def test_failure_has_its_line_and_its_cause():
    report = judged("runs_out")
    assert (report.failure.phase, report.failure.step, report.failure.line) == ("forward", 1, 5)
    assert report.findings[0].cause == "activations"


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Doubt("A branch was guessed."), "A branch was guessed."),
        (Unmodelled("cudaMallocManaged"), "does not model: cudaMallocManaged"),
        (OwnFault("Traceback\nKeyError: 3\n"), "within oomless, through no fault of the script's: KeyError: 3"),
        (MISSED, "torch 9.9 has no torch.gone"),
    ],
)
def test_anything_unseen_turns_a_fit_inconclusive_and_leaves_a_failure_standing(event, reason):
    report = judged("fits", event)
    assert report.verdict == "inconclusive"
    assert reason in report.reason
    assert judged("runs_out", event).verdict == "out_of_memory"


def test_crash_after_a_missed_patch_is_not_called_the_scripts_own():
    assert judged("crashes", MISSED).verdict == "inconclusive"


def test_process_that_never_summed_up_is_no_fit():
    transcript = replayed("fits")
    transcript.events = [event for event in transcript.events if not isinstance(event, Summary)]
    assert "ended abruptly" in judge(request(), transcript).reason


def test_usage_error_from_the_script_is_raised():
    with pytest.raises(OomlessError, match="no such field"):
        judged("fits", UsageError("no such field"))


@pytest.mark.parametrize(
    ("room", "events", "verdict"),
    [
        (1.01, [], "tight"),
        (1.16, [], "fits"),
        (1.16, [LoadingRace()], "tight"),
        (1.2, [LoadingRace()], "fits"),
        (1.2, [RoutedToExperts()], "tight"),
        (1.2, [EstimatedWorkspace(1 << 10)], "fits"),
        (1.2, [EstimatedWorkspace(1 << 30)], "tight"),
    ],
)
def test_margin_is_wider_where_the_real_reserve_is_less_sure(room, events, verdict):
    card = find_card("1GiB")
    capacity_bytes = card.context_bytes + int(room * judged("fits").peak.reserved_bytes)
    assert judged("fits", *events, card=replace(card, capacity_bytes=capacity_bytes)).verdict == verdict


def test_too_little_ram_is_out_of_memory_on_the_host():
    report = judged("fits", ram_bytes=1 << 20)
    assert (report.verdict, report.failure, report.findings[0].cause) == ("out_of_memory", None, "host-memory")


def test_event_crosses_the_wire_whole():
    events = replayed("runs_out").events
    assert [decode(json.loads(encode(event))) for event in events] == events


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line.update(kind="Renamed"),
        lambda line: line.pop("requested_bytes"),
        lambda line: line["facts"].update(renamed=line["facts"].pop("parameters")),
    ],
)
def test_renamed_kind_or_field_is_an_error_and_silences_no_rule(damage):
    line = json.loads(encode(replayed("runs_out").last(OutOfMemory)))
    damage(line)
    with pytest.raises((KeyError, TypeError)):
        decode(line)
