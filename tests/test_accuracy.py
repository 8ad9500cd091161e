"""The committed results of benchmarks/accuracy, and the margin and the docs that follow from them."""

import math
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from rehearsals import MIB

from oomless.host.analysis import margin
from oomless.records.report import Gpu, Peak, Report, Verdict

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks" / "accuracy"))
import scores  # noqa: E402
import setups  # noqa: E402
import stacks  # noqa: E402

RESERVES = [pair for _, pair in scores.errors(scores.pairs("A"), "reserved")]


def has_race(pair):
    return bool(pair.row["settings"]["quantization"]) and pair.outcome["transformers"] == "5.0.0"


def is_tight(allocated_mib, reserved_mib, room_mib, share=margin.TIGHT_MARGIN):
    gpu = Gpu("card", int((room_mib + 500) * MIB), 200 * MIB, 300 * MIB)
    peak = Peak(int(allocated_mib * MIB), int(reserved_mib * MIB))
    return margin.why_too_small(Report(Verdict.FITS, gpu, peak, margin=margin.Margin(share))) is not None


def excess(ratios):
    return math.ceil(100 * (max(ratios) - 1)) / 100


def test_every_row_that_can_be_re_enacted_has_a_result():
    rows = [row for row in scores.ROWS if row["protocol"] in setups.SCRIPTS]
    assert [pair.row for pair in (*scores.pairs(), *scores.pairs(held_out=True))] == rows


def test_results_meet_the_targets():
    assert scores.missed_targets() == []


def test_docs_show_the_committed_results():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert [title for title, table in scores.tables().items() if table not in page] == []


def test_repeats_of_one_setup_count_once():
    def pair(name, rehearsed_mib, **more):
        row = {"id": name, "measured": {"allocated_mib": 100}, **more}
        return scores.Pair(row, {"readings": {"allocated_mib": rehearsed_mib}})

    some = [pair("a", 110, repeat_group="a"), pair("b", 70, repeat_group="a"), pair("c", 100)]
    assert scores.mean_error(some, "allocated") == pytest.approx(0.1)


def test_margins_are_the_worst_errors_rounded_up():
    for constant, races in ((margin.TIGHT_MARGIN, False), (margin.RACE_MARGIN, True)):
        assert constant == excess(1 / (1 + pair.error("reserved")) for pair in RESERVES if has_race(pair) == races)
    overheads = (pair.measured_mib("reserved") / pair.outcome["report"]["allocated_mib"] for pair in RESERVES)
    assert excess(overheads) == margin.MOST_OVERHEAD


def test_no_row_is_called_a_fit_on_a_card_smaller_than_its_real_reserve():
    for pair in RESERVES:
        peaks = pair.outcome["report"]["allocated_mib"], pair.outcome["report"]["reserved_mib"]
        assert is_tight(
            *peaks, pair.measured_mib("reserved") - 1, margin.RACE_MARGIN if has_race(pair) else margin.TIGHT_MARGIN
        ), pair.row["id"]


@pytest.mark.parametrize(
    ("allocated_mib", "reserved_mib", "expected"),
    [(880, 890, False), (920, 920, True), (760, 990, True), (500, 1000, False)],
    ids=["room to spare", "full of tensors", "full of fragments", "full of cache"],
)
def test_tight_follows_the_reserve_unless_that_is_mostly_cache(allocated_mib, reserved_mib, expected):
    assert is_tight(allocated_mib, reserved_mib, 1000) == expected


@pytest.mark.parametrize(
    "name", ["liger-04", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fitcheck-0915-21", "xmem-21"))]
)
def test_engine_still_gives_the_measured_figure(name, tmp_path, monkeypatch):
    monkeypatch.setenv("OOMLESS_CACHE", str(tmp_path / "cache"))
    row = next(row for row in scores.ROWS if row["id"] == name)
    pair = scores.Pair(row, setups.outcome_of(setups.setup_of(row, stacks.CURRENT), tmp_path))
    errors = [error for figure in ("allocated", "reserved") if (error := pair.error(figure)) is not None]
    assert pair.outcome["verdict"] == "fits"
    assert errors == pytest.approx([0] * max(len(errors), 1), abs=0.005)


def test_margins_hold_on_rows_that_did_not_set_them():
    pairs = [pair for _, pair in scores.errors(scores.pairs(held_out=True), "reserved")]
    experts = defaultdict(list)
    for pair in pairs:
        if pair.has_experts:
            experts[pair.row["settings"].get("quantization")].append(pair.reserve_ratio())
        else:
            assert pair.reserve_ratio() <= 1 + margin.TIGHT_MARGIN, pair.row["id"]
    assert {pair.row["protocol"] for pair in pairs} >= {"fms-sft", "ibm-sft", "rasbt-speed", "optimum-generate"}
    assert excess(experts[None]) <= excess(experts["nf4"]) == margin.EXPERTS_MARGIN
