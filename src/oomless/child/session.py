"""Set the virtual GPU and its observers up when the script imports torch, and sum up when it ends."""

import atexit
import os
import re
from typing import Any

import torch

from oomless.child.device import driver, placeholder_pickles, placeholder_safetensors, placeholders, ram, values
from oomless.child.evidence import facts
from oomless.child.fastforward import wiring
from oomless.child.integrations import libraries, operator_log
from oomless.child.integrations.distributed import adapters
from oomless.child.process.lifecycle import lifecycle
from oomless.child.tracking.tracker import allocator, guesses, modules, ooms, phases, timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.memory import CardUse, Summary
from oomless.protocol.plan import PLAN
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.hooks.patching import around


def _on_cuda_start() -> None:
    for hook in lifecycle.at_cuda_start:
        hook()
    channel.emit(lifecycle.lineage())
    allocator.restart_history()
    torch._C._cuda_attach_out_of_memory_observer(ooms.observe)
    major, minor = torch.cuda.get_device_capability(0)
    built = [int(number) for name in torch._C._cuda_getArchFlags().split() for number in re.findall(r"\d+", name)]
    suitable = [sm for sm in built if sm <= 10 * major + minor]
    driver.use_kernels_for(max(suitable) if suitable else min(built))
    if not suitable:
        channel.caveat(
            f"torch {torch.__version__} has no kernels for this card (compute capability {major}.{minor}). "
            "The real run needs a CUDA 12.6 build, whose figures may differ a little."
        )


def _follow_safetensors(module: Any) -> None:
    placeholder_safetensors.patch_writer(module)
    around(module, "load_file")(phases.load_checkpoint)


def _count_devices(original: Any) -> int:
    """A single card is listed under several numbers, but it is one card."""
    return min(int(original()), PLAN.gpus)


def _note_cards_asked_for() -> None:
    asked = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    numbers = [int(number) for number in re.findall(r"(?:^|,)\s*(\d+)", asked)]
    needed = len(numbers) if PLAN.gpus == 1 else max(numbers, default=0) + 1
    if needed > PLAN.gpus:
        channel.caveat(
            f"CUDA_VISIBLE_DEVICES={asked} names cards that were not rehearsed. If they exist, pass --gpus {needed}."
        )


def install() -> None:
    around(torch.cuda, "_device_count_nvml")(_count_devices)
    atexit.register(_note_cards_asked_for)
    operator_log.watch_kernels()
    values.install()
    placeholders.install()
    placeholder_pickles.install()
    for observer in (allocator, modules, phases, guesses, wiring, libraries, adapters, operator_log):
        observer.install()
    if PLAN.keeps_history:
        from oomless.child.history.recorder import Recorder

        Recorder().install()
    ooms.listeners.append(facts.describe)
    when_imported("safetensors.torch", _follow_safetensors)
    torch.cuda._lazy_call(_on_cuda_start)
    lifecycle.begin_observing(_summary, guesses.was_just_read)


def _summary() -> Summary | None:
    if not torch.cuda.is_initialized():
        return None
    timeline.settle()
    for hook in lifecycle.at_summary:
        hook()
    timeline.announce_next_phase()  # which tells that this summary was not the last word
    return Summary(
        cards=[
            CardUse(index=driver.card_of(device), peaks=peaks, breakdown=timeline.owners_at_peak.get(device))
            for device, peaks in timeline.peaks.items()
        ],
        updates_run=timeline.tally.updates,
        backwards=timeline.tally.backwards,
        launches=driver.launches(),
        skipped=timeline.tally.skipped,
        ooms=ooms.count,
        backwards_since_oom=timeline.tally.backwards - ooms.backwards_at_last,
        host_bytes=ram.peak_bytes(),
        retries=allocator.retries(),
    )
