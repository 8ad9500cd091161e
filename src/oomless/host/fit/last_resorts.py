"""Searches beyond one space: shorter rows, another card, or another number of cards."""

from dataclasses import replace

from oomless.host.analysis import margin
from oomless.host.fit.integers import Climb
from oomless.host.fit.pool import RunnerPool, roomy
from oomless.host.fit.search import Search
from oomless.host.fit.space import Choice, Processes, Space, changed
from oomless.host.fit.trials import Trial, room_bytes
from oomless.host.gpus import Card, known_cards
from oomless.host.request import command_line
from oomless.host.request.request import Request

_FEWEST_TOKENS = 16
_MOST_SEARCHES = 2
_NEWEST_NEEDED_SM = 80  # an older card than the one asked for may lack bf16 or flash attention


def with_shorter_rows(pool: RunnerPool, search: Search) -> Space | None:
    """Return the space with rows cut to the most tokens with which the leanest settings fit."""
    space = search.space
    point = Search(pool, space).leanest()
    if point is None or space.survey.tokens <= _FEWEST_TOKENS or "truncate_to" in space.request.settings:
        return None

    def cut(tokens: int) -> Request:
        return changed(space.request, {**space.changes(point), "truncate_to": tokens})

    climb = Climb(pool, cut, _FEWEST_TOKENS)
    climb.beyond = space.survey.tokens
    climb.note(_FEWEST_TOKENS, pool.one(cut(_FEWEST_TOKENS)))
    if not climb.fitting:
        return None
    climb.run()
    shorter = {"truncate_to": climb.fitting[0]}
    survey = pool.one(changed(space.survey.request, shorter))
    return Space(changed(space.request, shorter), survey, space.allowed, space.processes) if survey.has_ended else None


def _first_fit(pool: RunnerPool, spaces: list[Space]) -> Choice | None:
    """Search the first few of these in which anything is expected to fit."""
    searches = (Search(pool, space) for space in spaces)
    hopeful = (each for each in searches if (point := each.leanest()) and each.outlook.may_fit(point))
    for _, search in zip(range(_MOST_SEARCHES), hopeful, strict=False):
        search.run(alternatives=0, refinements=0)
        if ranked := search.ranked():
            return search.choice(ranked[0])
    return None


def _larger_cards(request: Request) -> list[Card]:
    return [
        card
        for card in sorted(known_cards(), key=lambda card: (card.capacity_bytes, not card.is_context_measured))
        if card.capacity_bytes > request.card.capacity_bytes and card.sm >= min(request.card.sm, _NEWEST_NEEDED_SM)
    ]


def on_smallest_card(pool: RunnerPool, space: Space) -> Choice | None:
    cards = {card.capacity_bytes: card for card in reversed(_larger_cards(space.request))}
    requests = (replace(space.request, card=cards[capacity]) for capacity in sorted(cards))
    return _first_fit(pool, [Space(request, space.survey, space.allowed, space.processes) for request in requests])


def unchanged_on_smallest_card(pool: RunnerPool, request: Request) -> Trial | None:
    survey = pool.one(roomy(request))
    needed_bytes = margin.room_needed_bytes(survey.report.peak, survey.report.margin)
    requests = [replace(request, card=card) for card in _larger_cards(request) if survey.has_ended]
    large_enough = [each for each in requests if room_bytes(each) >= needed_bytes]
    return next((trial for trial in map(pool.one, large_enough[:_MOST_SEARCHES]) if trial.fits), None)


def on_fewest_cards(pool: RunnerPool, space: Space) -> Choice | None:
    """Return the same effective batch on fewer cards, with changes that are allowed."""
    is_countable = space.processes is not None or command_line.counting_flag(space.request.target)
    if space.ranks == 1 or not is_countable or space.batching.windows_key is None:
        return None
    replicas = space.processes.replicas if space.processes else space.ranks
    counts = [count for count in range(1, space.ranks) if space.batching.window_rows * replicas % count == 0]
    fewer = [Processes(count=count, replicas=replicas) for count in counts]
    return _first_fit(pool, [Space(space.request, space.survey, space.allowed, each) for each in fewer])
