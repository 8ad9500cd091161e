"""Banks whose items carry a counter, and containers that hold the same tensors."""

import pytest
from small_loops import SETUP

ITEM = """
    import bisect, dataclasses, heapq

    def item():
        return torch.empty(1 << 17, device="cuda")

    @dataclasses.dataclass
    class Entry:
        born: int
        features: torch.Tensor
"""
ITEM_BYTES = 1 << 19


def kept_items(project, script):
    """At the peak, beside a step's own memory."""
    outcome = project.rehearse(SETUP, ITEM, script).fits()
    assert outcome.report["steps_run"] < 400
    assert not outcome.notes("Less was skipped")
    return (outcome.peak_bytes - (17 << 20)) / ITEM_BYTES


BOUNDED = {
    "a list that is made anew": (
        "[]",
        "bank.append((number, item())); bank = [(born, x) for born, x in bank if number - born < 500]",
    ),
    "a deque that drops one": (
        "collections.deque()",
        "bank.append({'born': number, 'x': item()}); bank[0]['born'] <= number - 500 and bank.popleft()",
    ),
    "a dict by step": (
        "{}",
        "bank[number] = item(); bank = {born: x for born, x in bank.items() if born > number - 500}",
    ),
    "a dict by name": (
        "{}",
        "bank[f'n{number}'] = number, item(); bank = {k: v for k, v in bank.items() if number - v[0] < 500}",
    ),
    "objects that are pruned now and then": (
        "[]",
        "bank.append(Entry(number, item())); bank = [e for e in bank if number % 100 or e.born > number - 400]",
    ),
    "ages that each step adds to": (
        "[]",
        "bank.append([0, item()]); [e.__setitem__(0, e[0] + 1) for e in bank]; bank = [e for e in bank if e[0] < 500]",
    ),
    "a heap of the hardest": (
        "[]",
        "heapq.heappush(bank, (0.5, number, item())); len(bank) > 500 and heapq.heappop(bank)",
    ),
    "a sorted list": ("[]", "bisect.insort(bank, (random.random(), number, item())); del bank[500:]"),
}


@pytest.mark.parametrize(("empty", "keeping"), BOUNDED.values(), ids=BOUNDED)
def test_bank_that_drops_items_by_what_they_carry_stays_bounded(project, empty, keeping):
    script = f"""
        random.seed(0)
        bank = {empty}
        for number in range(200_000):
            step()
            {keeping}
    """
    assert kept_items(project, script) == pytest.approx(500, abs=5)


def test_bank_whose_age_limit_rises_fills_up_to_the_last(project):
    script = """
        bank = collections.deque()
        for number in range(100_000):
            step()
            bank.append((number, item()))
            while bank[0][0] <= number - (200 if number < 70_000 else 900):
                bank.popleft()
    """
    assert kept_items(project, script) == pytest.approx(900, abs=5)


@pytest.mark.parametrize("counter", ["epoch * 50 + number", "epoch * 50"])
def test_items_are_picked_by_their_counter_after_the_loop(project, counter):
    script = f"""
        bank = []
        for epoch in range(18):
            for number in range(50):
                step()
                bank.append(Entry({counter}, item()))
        late = torch.stack([each.features for each in bank if each.born >= 300])
    """
    assert kept_items(project, script) == pytest.approx(900 + 600, rel=0.02)


def test_rows_in_records_are_not_counted_past_their_range(project):
    script = """
        bank = []
        for (row,) in DataLoader(TensorDataset(torch.arange(1000) % 200), batch_size=None):
            step()
            bank.append((row.item(), item()))
        assert max(row for row, _ in bank) < 200
    """
    assert kept_items(project, script) == pytest.approx(1000, abs=5)


SHARED = {
    "a copy that each step makes": ("other = list(bank)", "pass"),
    "a slice that each step makes": ("other = bank[-800:]", "pass"),
    "a list that is dropped": ("other.append(bank[-1])", "del other"),
    "the first list, when that is dropped": ("other.append((bank[-1], 1))", "del bank"),
    "records that are lists": ("other.append([bank[-1], 1])", "del bank"),
    "slices": ("other.append(bank[-1][:8])", "del bank"),
    "every third": ("number % 3 or other.append(bank[-1])", "del other"),
    "a list for each class": ("classes[number % 10].append(bank[-1])", "del bank"),
}


@pytest.mark.parametrize(("keeping", "dropping"), SHARED.values(), ids=SHARED)
def test_tensors_that_two_containers_hold_stay_while_one_does(project, keeping, dropping):
    script = f"""
        bank, other, classes = [], [], collections.defaultdict(list)
        for number in range(1200):
            step()
            bank.append(item())
            {keeping}
        {dropping}
        more = torch.empty(200 << 17, device="cuda")
    """
    assert kept_items(project, script) == pytest.approx(1400, abs=10)


def test_list_of_each_epoch_takes_nothing_from_that_of_the_run(project):
    script = """
        everything = []
        for epoch in range(3):
            own = []
            for _ in range(500):
                step()
                own.append(item())
                everything.append(own[-1])
    """
    assert kept_items(project, script) == pytest.approx(1500, abs=10)


def test_items_that_outlive_their_neighbours_keep_their_segments(project):
    script = """
        bank, some = [], []
        for number in range(1500):
            step()
            bank.append(item())
            if number % 3 == 0:
                some.append(bank[-1])
        bank.clear()
        step(50_000)
    """
    assert project.rehearse(SETUP, ITEM, script).failure


def test_graphs_go_with_their_list_though_another_has_the_outputs_detached(project):
    script = """
        outputs, detached = [], []
        for _ in range(1000):
            outputs.append(model(ones(64).cuda()))
            detached.append(outputs[-1].detach())
            step()
        outputs.clear()
        step(50_000)
    """
    project.rehearse(SETUP, script).fits()


def test_transitions_that_share_their_states_count_each_once(project):
    script = """
        buffer, state = [], item()
        for _ in range(1400):
            step()
            buffer.append((state, 1, state := item()))
    """
    assert kept_items(project, script) == pytest.approx(1400, rel=0.005)


LISTS = {
    "records": ("[]", "bank.append([item(), 1, item()])", "for state, action, after in bank: pass"),
    "layers": ("[]", "bank.append([item(), item()])", "assert {*map(len, bank)} == {2}"),
    "layers by step": ("{}", "bank[number] = [item(), item()]", "assert {*map(len, bank.values())} == {2}"),
}


@pytest.mark.parametrize(("empty", "keeping", "use"), LISTS.values(), ids=LISTS)
def test_lists_that_steps_add_whole_keep_their_length(project, empty, keeping, use):
    script = f"""
        bank = {empty}
        for number in range(700):
            step()
            {keeping}
        {use}
    """
    assert kept_items(project, script) == pytest.approx(1400, abs=10)


ON_THE_HOST = {
    "dicts": ("{'x': torch.empty(1 << 17)}", "each['x'] = each['x'].cuda()"),
    "arrays": ("[numpy.empty(1 << 17, 'float32')]", "each[0] = torch.from_numpy(each[0]).cuda()"),
    "objects": ("Entry(0, torch.empty(1 << 17))", "each.features = each.features.cuda()"),
    "models": ("nn.Sequential(nn.Linear(512, 256, bias=False))", "each.cuda()"),
    "state dicts": (
        "collections.OrderedDict((str(key), torch.empty(2048)) for key in range(64))",
        "each.update({key: value.cuda() for key, value in each.items()})",
    ),
}


@pytest.mark.parametrize(("kept", "moving"), ON_THE_HOST.values(), ids=ON_THE_HOST)
def test_items_on_the_host_that_are_moved_to_the_card_in_place_all_count(project, kept, moving):
    script = f"""
        import numpy
        bank = []
        for _ in range(300):
            step()
            bank.append({kept})
        for each in bank:
            {moving}
    """
    assert kept_items(project, script) == pytest.approx(300, abs=5)
