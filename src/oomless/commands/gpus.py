"""`oomless gpus`"""

from rich.console import Console
from rich.table import Table

from oomless.cards import all_cards
from oomless.units import MIB


def gpus() -> None:
    """List the cards that --gpu knows."""
    table = Table(box=None, caption="Sizes in MiB. ~ marks an estimate.", caption_justify="left", pad_edge=False)
    for heading in ("--gpu", "Card"):
        table.add_column(heading, no_wrap=True)
    for heading in ("Capacity", "Context", "Compute"):
        table.add_column(heading, justify="right")
    for card in all_cards():
        capacity = f"{'' if card.is_capacity_measured else '~'}{card.capacity_bytes // MIB:,}"
        context = f"{'' if card.is_context_measured else '~'}{card.context_bytes // MIB}"
        table.add_row(card.key, card.name, capacity, context, card.compute_capability)
    Console().print(table)
