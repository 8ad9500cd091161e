"""The price of operators, against some that were timed on real cards, and its wording."""

import json
from pathlib import Path

import pytest

from oomless.host import timing
from oomless.host.gpus import all_cards, find_card, rates
from oomless.host.render.timing import duration
from oomless.protocol.events.operators import Mix, Operand, Operator, OperatorTrace, Stretch
from oomless.protocol.events.ranks import Rank


def matrix(rows, columns, dtype="bfloat16", **more):
    item_bytes = 4 if dtype == "float32" else 2
    return Operand(shape=[rows, columns], strides=[columns, 1], dtype=dtype, item_bytes=item_bytes, **more)


def product(rows, depth, columns, dtype="bfloat16"):
    inputs = {"self": matrix(rows, depth, dtype), "mat2": matrix(depth, columns, dtype)}
    return Operator(name="aten::mm", inputs=inputs, outputs=[matrix(rows, columns, dtype)])


def trace(operator, pid=1, **options):
    mixes, stretches = [Mix(calls=[(0, 1)], **options)], [Stretch(mix=0, phase="evaluate")]
    return OperatorTrace(operators=[operator], mixes=mixes, stretches=stretches, pid=pid)


def ms(card, operator, gpus=1, **options):
    return 1000 * timing.predict(find_card(card), [trace(operator, **options)], gpus).total_seconds


@pytest.mark.parametrize(
    ("card", "operator", "measured_ms"),
    [
        ("a100-80gb", product(8192, 16384, 4096), 4.048),  # from ai-dynamo/aiconfigurator
        ("a100-80gb", product(1, 4096, 65536), 0.337),
        ("h100-sxm", product(8192, 4096, 16384), 1.322),
        ("t4", product(65536, 2048, 8192, "float32"), 677.6),  # from sitar-lab/NeuSight
    ],
)
def test_product_takes_what_it_took_on_the_card(card, operator, measured_ms):
    assert ms(card, operator) == pytest.approx(measured_ms, rel=0.2)


def test_tf32_and_bfloat16_help_only_a_card_that_has_them():
    single = product(8192, 8192, 8192, "float32")
    assert ms("a100", single, matmul_tf32=True) < ms("a100", single) / 6
    assert ms("t4", single, matmul_tf32=True) == ms("t4", single)
    assert ms("t4", product(8192, 8192, 8192)) > 5 * ms("t4", product(8192, 8192, 8192, "float16"))


def test_small_kernels_go_at_the_hosts_pace_whatever_the_card_and_have_a_wider_range():
    small, large = (timing.predict(find_card("h200"), [trace(product(side, side, side))]) for side in (64, 8192))
    assert ms("t4", product(64, 64, 64, "float16")) == pytest.approx(1000 * small.total_seconds, rel=0.05)
    assert small.high_seconds / small.low_seconds > 1.3 * large.high_seconds / large.low_seconds


def test_copy_to_the_host_goes_at_the_pace_of_pcie():
    on_card, on_host = matrix(1 << 15, 1 << 14), matrix(1 << 15, 1 << 14, is_on_card=False)
    gibibyte = Operator(name="aten::copy_", inputs={"self": on_host, "src": on_card}, outputs=[on_host], launches=0)
    assert 1 / 0.0158 < ms("t4", gibibyte) < 1 / 0.008  # PCIe 3 peaks at 15.8 GB/s


def test_collective_is_quicker_over_nvlink_and_free_alone():
    reduction = Operator(name="c10d::allreduce_", inputs={"tensors": matrix(1 << 15, 1 << 14)}, outputs=[])
    assert ms("l40s", reduction, gpus=8) > 10 * ms("a100", reduction, gpus=8) > 1000 * ms("a100", reduction)


def test_ranks_work_side_by_side_and_other_processes_one_after_another():
    card, traces = find_card("a100"), [trace(product(4096, 4096, 4096), pid) for pid in (1, 2)]
    alone = timing.predict(card, traces[:1]).total_seconds
    assert timing.predict(card, [*traces, Rank(0, pid=1), Rank(1, pid=2)], gpus=2).total_seconds == alone
    assert timing.predict(card, traces).total_seconds == 2 * alone


def test_card_without_a_source_has_no_time_but_can_rank_runs():
    card, events = find_card("titan-rtx"), [trace(product(4096, 4096, 4096, "float16"))]
    assert timing.predict(card, events) is None
    assert timing.for_ranking(card, events).total_seconds > 0


def test_every_rate_is_of_a_listed_card_and_credits_its_sources():
    listing = json.loads(Path(rates.__file__).with_suffix(".json").read_text())
    assert rates.by_card_name().keys() <= {card.name for card in all_cards()}
    assert all(entry["sources"] and set(entry["sources"]) <= listing["sources"].keys() for entry in listing["cards"])


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0.0042, "4.2 ms"),
        (0.617, "0.62 s"),
        (89, "89 s"),
        (750, "12 min"),
        (3590, "1 h"),
        (11_500, "3 h 10 min"),
        (35_990, "10 h"),
        (1e6, "12 days"),
    ],
)
def test_duration_is_no_more_exact_than_it_is_known(seconds, words):
    assert duration(seconds) == words


def test_rnn_follows_cudnns_switch_for_tf32():
    inputs = {"input": matrix(25_600, 1024, "float32"), "weight": matrix(8192, 1024, "float32")}
    rnn = Operator(name="aten::_cudnn_rnn", inputs=inputs, outputs=[inputs["input"]])
    assert ms("h100-sxm", rnn, conv_tf32=True) < ms("h100-sxm", rnn, conv_tf32=False, matmul_tf32=True) / 2
