"""Rehearsed figures against measured ones. An error is (rehearsed - measured) / measured."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import stacks

ROWS = json.loads(Path(__file__).with_name("measurements.json").read_text())
RESULTS = Path(__file__).with_name("results.json")


@dataclass(frozen=True)
class Pair:
    """A row and its rehearsal."""

    row: dict
    outcome: dict

    @property
    def ran_out(self) -> bool:
        return self.row["measured"].get("oom", False)

    @property
    def family(self) -> str:
        settings, protocol = self.row["settings"], self.row["protocol"]
        if protocol == "fitcheck":
            return f"fitcheck, {'QLoRA' if settings['quantization'] else 'LoRA'}"
        if protocol == "xmem":
            return f"xmem, {'CNNs' if 'image_size' in settings else 'language models'}"
        if protocol.endswith("-sft") and protocol != "fakegpu-sft":
            return f"{protocol}, {'FSDP' if settings['distributed'] else 'one card'}"
        if self.is_no_peak:
            return f"{protocol}, Qwen3"
        if "compile" in settings:
            return f"{protocol}, {'compiled' if settings['compile'] else 'eager'}"
        return protocol

    @property
    def is_no_peak(self) -> bool:
        """These rows give the weights, the last cache and a workspace: too little for any pass over their prompt."""
        return self.row["protocol"] == "qwen-generate" and "Qwen3" in self.row["model"]

    @property
    def has_experts(self) -> bool:
        return "Mixtral" in self.row["model"]

    @property
    def has_only_the_whole_card(self) -> bool:
        """Whether the row gives nvidia-smi's reading with no baseline. The rehearsal's context then counts too."""
        return self.row["protocol"] in ("fms-sft", "ibm-sft")

    def measured_mib(self, figure: str) -> float | None:
        measured = {} if self.ran_out and self.has_only_the_whole_card else self.row["measured"]
        if figure == "reserved" and "reserved_mib" not in measured and "process_mib" in measured:
            return measured["process_mib"] - measured.get("context_mib", 0)  # NVML's reading stands in
        return measured.get(f"{figure}_mib")

    def rehearsed_mib(self, figure: str) -> float | None:
        if figure == "reserved" and self.has_only_the_whole_card and self.outcome["readings"]:
            return self.outcome["report"]["used_mib"]
        return self.outcome["readings"].get(f"{figure}_mib")

    def reserve_ratio(self) -> float:
        """The real reserve over the rehearsed one, without what a reading of the whole card has beside it."""
        ours_mib = (
            self.outcome["report"]["reserved_mib"] if self.has_only_the_whole_card else self.rehearsed_mib("reserved")
        )
        return 1 + (self.measured_mib("reserved") - self.rehearsed_mib("reserved")) / ours_mib

    def error(self, figure: str) -> float | None:
        measured, rehearsed = self.measured_mib(figure), self.rehearsed_mib(figure)
        return None if measured is None or rehearsed is None else rehearsed / measured - 1


def read_results() -> dict[tuple[str, str], dict]:
    """Outcomes, by row and stack."""
    return {(entry.pop("id"), entry.pop("stack")): entry for entry in json.loads(RESULTS.read_text())}


def write_results(results: dict[tuple[str, str], dict]) -> None:
    lines = (json.dumps({"id": name, "stack": stack, **results[name, stack]}) for name, stack in sorted(results))
    RESULTS.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def pairs(grade: str = "AB", stack: str | None = None, held_out: bool = False) -> list[Pair]:
    """Each row in its own stack, unless one is named. Rows that are held out had no part in setting a margin."""
    results = read_results()
    rows = (row for row in ROWS if row["grade"] in grade and row.get("held_out", False) == held_out)
    keyed = ((row, (row["id"], stack or stacks.own_to(row))) for row in rows)
    return [Pair(row, results[key]) for row, key in keyed if key in results]


def errors(some: list[Pair], figure: str) -> list[tuple[float, Pair]]:
    return [(error, pair) for pair in some if (error := pair.error(figure)) is not None]


def mean_error(some: list[Pair], figure: str) -> float:
    """Of absolute errors. The repeats of one setup are averaged first, and so count once."""
    groups = defaultdict(list)
    for error, pair in errors(some, figure):
        groups[pair.row.get("repeat_group", pair.row["id"])].append(abs(error))
    return mean(mean(group) for group in groups.values())


def worst_error(some: list[Pair], figure: str) -> tuple[float, Pair]:
    return max(errors(some, figure), key=lambda item: abs(item[0]))


def _line(name: str, some: list[Pair]) -> str:
    cells = [name, str(len(some))]
    for figure in ("allocated", "reserved"):
        if errors(some, figure):
            error, pair = worst_error(some, figure)
            cells += [f"{mean_error(some, figure):.2%}", f"{error:+.2%} ({pair.row['id']})"]
        else:
            cells += ["", ""]
    right = ("fits", "tight"), ("out_of_memory",)
    cells.append(f"{sum(pair.outcome['verdict'] in right[pair.ran_out] for pair in some)} of {len(some)}")
    return f"| {' | '.join(cells)} |"


def table(some: list[Pair], total: str | None = None) -> str:
    families = defaultdict(list)
    for pair in some:
        families[pair.family].append(pair)
    lines = ["| Family | Rows | Allocated, mean | Worst | Reserved, mean | Worst | Right verdicts |", "|---" * 7 + "|"]
    lines += [_line(family, members) for family, members in families.items()]
    return "\n".join([*lines, _line(total, some)] if total else lines)


def tables() -> dict[str, str]:
    """As docs/benchmarks.md shows them."""
    return {
        "Grade A": table(pairs("A"), "**All of grade A**"),
        "Grade B": table(pairs("B")),
        "Grade A, on the current versions": table(pairs("A", stacks.CURRENT)),
        "Held out": table(pairs(held_out=True), "**All held out**"),
    }


def missed_targets() -> list[str]:
    best, held_out = pairs("A"), pairs(held_out=True)
    everywhere = (*pairs(), *pairs(stack=stacks.CURRENT), *held_out, *pairs(stack=stacks.CURRENT, held_out=True))
    # Inductor's plan changes with its version. modded_nanogpt.py has the compiled runs of a torch that we support.
    eager = [pair for pair in held_out if not pair.row["settings"].get("compile") and not pair.is_no_peak]
    targets = {
        "peak allocated within 0.5% on average": mean_error(best, "allocated") <= 0.005,
        "peak allocated within 2% at worst": abs(worst_error(best, "allocated")[0]) <= 0.02,
        "peak reserved within 3% on average": mean_error(best, "reserved") <= 0.03,
        "held out and eager, peak allocated within 2% on average": mean_error(eager, "allocated") <= 0.02,
        "held out, peak reserved within 5% on average": mean_error(held_out, "reserved") <= 0.05,
        "no run that ran out is called a fit": not any(
            pair.ran_out and pair.outcome["verdict"] == "fits" for pair in everywhere
        ),
    }
    return [target for target, is_met in targets.items() if not is_met]
