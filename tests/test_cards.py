import pytest

from oomless.cards import all_cards, find_card
from oomless.errors import OomlessError
from oomless.units import parse_size


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("t4", "Tesla T4"),
        ("NVIDIA Tesla T4 16GB", "Tesla T4"),
        ("a100-80gb", "A100 80GB"),
        ("a100_80g", "A100 80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("RTX 3070", "RTX 3070"),
        ("rtx3070", "RTX 3070"),
        ("NVIDIA GeForce RTX 4070", "RTX 4070"),
        ("4070ti", "RTX 4070 Ti"),
        ("titan-rtx", "TITAN RTX"),
        ("Tesla V100-PCIE-32GB", "Tesla V100 32GB"),
        ("a10", "A10"),
        ("a10g", "A10G"),
        ("NVIDIA H100 80GB HBM3", "H100 80GB SXM"),
        ("h100-pcie", "H100 80GB PCIe"),
        ("a6000", "RTX A6000"),
    ],
)
def test_card_is_found_as_people_type_it(typed, name):
    assert find_card(typed).name == name


def test_every_card_is_found_by_its_own_names_and_has_a_context():
    for card in all_cards():
        assert find_card(card.key).name == find_card(card.name).name == card.name
        assert card.context_bytes >= 100 << 20
        assert card.is_context_measured or any("estimated" in caveat for caveat in card.caveats)


def test_ambiguous_name_means_the_smallest_and_says_so():
    card = find_card("a100")
    assert card.name == "A100 40GB"
    assert "a100-80gb" in card.caveats[-1]


@pytest.mark.parametrize("typed", ["", "rtx", "a100-20gb", "rtx 3080 ti", "quadro rtx 6000", "rtx 6000"])
def test_card_that_is_not_listed_is_not_taken_for_another(typed):
    with pytest.raises(OomlessError, match="Unknown GPU"):
        find_card(typed)


@pytest.mark.parametrize(
    ("text", "size_bytes"), [("24GiB", 24 << 30), ("1.5 gib", 3 << 29), ("16GB", 16 * 10**9), ("800M", 800 << 20)]
)
def test_sizes_are_read_with_their_units(text, size_bytes):
    assert parse_size(text, "--gpu") == find_card(text).capacity_bytes == size_bytes
