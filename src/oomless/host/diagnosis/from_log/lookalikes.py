"""Clues in the wording itself, where it is not the allocator's usual message."""

import ast
import math

from oomless.common.units import GIB, size
from oomless.host.diagnosis import remedies
from oomless.host.diagnosis.evidence import DECISIVE, Clue
from oomless.host.diagnosis.from_log.case import Case
from oomless.host.diagnosis.from_log.rule import Clues
from oomless.host.logs.source.script import Script, keyword
from oomless.host.logs.wordings import CARD_MAY_BE_FULL, Kind
from oomless.records.report import Cause, Fix, Phase

_HOST, _OTHER = Cause.HOST_MEMORY, Cause.NOT_MEMORY
_SMALLEST_VOCABULARY = 30_000  # of the common pretrained models
_BY_WORDING = {
    Kind.RAY_NODE: [Clue(_HOST, DECISIVE, "The message is from Ray's monitor of RAM.", fixes=[remedies.FEWER_TASKS])],
    Kind.HOST_LIMIT: [Clue(_HOST, DECISIVE, "The log names the system's own limit on RAM.")],
    Kind.KILLED: [
        Clue(_HOST, 80, "Signal 9 came with no error about the card."),
        Clue(_OTHER, 30, "A person or a scheduler can send the same signal.", fixes=[remedies.MORE_TIME]),
    ],
    Kind.TIME_LIMIT: [Clue(_OTHER, 80, "The job ran out of time, or was pre-empted.", fixes=[remedies.MORE_TIME])],
    Kind.NO_ROOM_FOR_WEIGHTS: [
        Clue(Cause.WEIGHTS_TOO_LARGE, 80, "The loader found less free room on the card than the weights take."),
        Clue(Cause.OTHER_PROCESS, 45, "It counts only what is free, so another process may hold the rest."),
        Clue(Cause.SEARCH_LEFTOVER, 40, "A model that this process loaded earlier may still be on the card."),
    ],
    Kind.DUPLICATE_GPU: [Clue(Cause.ALL_RANKS_ON_ONE_GPU, DECISIVE, "NCCL names the two ranks and their card.")],
    Kind.BAD_INDEX: [
        Clue(_OTHER, DECISIVE, "The log has a kernel's failed assertion.", fixes=[remedies.CHECK_INDICES])
    ],
    Kind.KERNEL_LIMIT: [
        Clue(_OTHER, 80, "The limit is one kernel's, whatever the batch.", fixes=[remedies.SMALLER_KERNEL])
    ],
    Kind.BAD_ACCESS: [Clue(_OTHER, 80, "A bad index, a tensor of over 2³¹ elements or a wrong build does this.")],
    Kind.CUDNN_WORKSPACE: [
        Clue(
            _OTHER, 38, "A cuDNN that does not match PyTorch fails in the same words.", fixes=[remedies.MATCH_VERSIONS]
        )
    ],
    Kind.OVERFLOW: [Clue(Cause.ABSURD_ALLOCATION, 80, "A size was negative, or came from bad data.")],
    Kind.WORKER_LOST: [
        Clue(_HOST, 55, "Most often the system ends a worker when RAM or shared memory runs out."),
        Clue(_OTHER, 45, "The worker may have crashed in the data's own code.", fixes=[remedies.NO_WORKERS]),
    ],
    Kind.NCCL: [
        Clue(_OTHER, 50, "Nothing in this log says that memory ran out.", fixes=[remedies.FIND_THE_FIRST_RANK]),
        Clue(Cause.ACTIVATIONS, 30, "Another rank may have run out of memory on its batch."),
        Clue(_HOST, 30, "Another rank may have been ended for using too much RAM."),
    ],
}


def wording_names_the_cause(case: Case) -> Clues:
    yield from _BY_WORDING.get(case.crash.kind, [])


def server_could_not_start(case: Case) -> Clues:
    figures, crash = case.figures, case.crash
    if crash.kind is Kind.NO_ROOM_AT_START:
        share = math.floor(100 * figures.share(figures.free_bytes)) / 100
        lower = [Fix(f"gpu_memory_utilization={share}, which is what was free.", False)] if share >= 0.1 else []
        text = "Part of the card was taken before the server started."
        yield Clue(Cause.OTHER_PROCESS, 80, text, fixes=[remedies.FREE_THE_CARD, *lower])
    elif crash.kind is Kind.NO_ROOM_FOR_CACHE:
        longest = crash.says(r"(?:maximum model length is |stored in KV cache \()([1-9]\d{0,8})")
        fixes = [Fix(f"max_model_len={longest[1]}, the longest whose cache fits.", False)] if longest else []
        yield Clue(Cause.KV_CACHE, 80, "The cache for the longest sequence does not fit.", fixes=fixes)
        yield Clue(Cause.WEIGHTS_TOO_LARGE, 50, "The weights may leave little room for any cache.")
        yield Clue(Cause.OTHER_PROCESS, 40, "The log does not show whether the server had the card to itself.")
    if case.is_about_the_card and (warm_up := crash.says(r"warming up sampler with (\d{1,9}) dummy")):
        yield Clue(Cause.VOCAB_LOGITS, 70, f"The server tried the logits of {warm_up[1]} sequences at once.")


def another_error_ended_it(case: Case) -> Clues:
    if case.crash.kind is Kind.OTHER_ERROR:
        yield Clue(
            _OTHER, 80, f"The log's last error is `{case.crash.message[:200]}`.", fixes=[remedies.MEND_THE_ERROR]
        )
    elif later := case.crash.later_error:
        text = f"The run got over its lack of memory, and failed later with `{later}`."
        yield Clue(_OTHER, 65, text, fixes=[remedies.MEND_THE_ERROR])


def host_refused(case: Case) -> Clues:
    if case.crash.kind is not Kind.HOST_ALLOCATOR:
        return
    if not (requested_bytes := case.figures.requested_bytes):
        yield Clue(_HOST, 85, "The message is from the host's allocator.")
        return
    is_vast, is_large = requested_bytes >= 2048 * GIB, requested_bytes >= 32 * GIB
    yield Clue(_HOST, 60 if is_vast else 80 if is_large else DECISIVE, f"The host refused {size(requested_bytes)}.")
    if is_large:
        text = f"Few tensors are meant to be {size(requested_bytes)}."
        yield Clue(Cause.ABSURD_ALLOCATION, 65 if is_vast else 50, text)


def shared_memory_is_full(case: Case) -> Clues:
    if case.crash.kind is Kind.SHARED_MEMORY:
        # A file that shrinks while it is mapped gives a bus error too.
        weight = DECISIVE if case.crash.says(r"\bshm\b|shared memory") else 80 if case.crash.says("worker") else 50
        yield Clue(_HOST, weight, "Containers get only 64 MiB of shared memory by default.", fixes=[remedies.MORE_SHM])


def pinning_failed(case: Case) -> Clues:
    pins = case.trace.tip.find(code=r"pin_memory(\(|=true)") or case.crash.says("pin memory thread|HostAllocator")
    if pins and case.crash.kind in (Kind.RUNTIME, Kind.OLD_RUNTIME):
        text = "It failed while pinning the host's RAM, which CUDA reports in the same words."
        yield Clue(_HOST, 80, text, fixes=[remedies.NO_PINNING])


def _bad_index(script: Script) -> tuple[ast.AST, str] | None:
    added = script.call("add_tokens|add_special_tokens")
    if added and not script.call("resize_token_embeddings"):
        return added, "adds tokens, and the model's embeddings are not resized"
    tables = [script.count(call.args[0]) for call in script.calls("Embedding") if call.args]
    rows = max([script.number("vocab_size", "num_embeddings"), *tables])
    for call in script.calls("randint"):
        high = max(script.count(node) for node in [keyword(call, "high"), *call.args[:2]])
        if high > rows > 0:
            return call, f"draws indices beyond the {rows:,} rows of the embedding"
        if high > _SMALLEST_VOCABULARY and not rows and script.call("from_pretrained"):
            return call, "draws token ids with no regard to the model's vocabulary"
    return None


def script_has_a_bad_index(case: Case) -> Clues:
    if case.crash.kind in {*CARD_MAY_BE_FULL, Kind.BAD_INDEX} and (found := _bad_index(case.script)):
        yield Clue(_OTHER, 80, f"{case.script.quote(found[0])} {found[1]}.", found[0], [remedies.CHECK_INDICES])


def library_failed(case: Case) -> Clues:
    kind = case.crash.kind
    if kind not in (Kind.CUBLAS, Kind.CUDNN, Kind.SOLVER):
        return
    if case.crash.says("_(NOT_SUPPORTED|BAD_PARAM|INVALID_VALUE|ARCH_MISMATCH|VERSION_MISMATCH)"):
        fix = remedies.SPLIT_THE_TENSOR if kind is Kind.CUDNN else remedies.MATCH_VERSIONS
        yield Clue(_OTHER, 72, "This status is about the call's shapes, types or versions, and not room.", fixes=[fix])
    elif kind is Kind.CUBLAS:
        text = "cuBLAS often takes the blame for an embedding that was given an index out of range just before."
        yield Clue(_OTHER, 42 if case.phase is Phase.BACKWARD else 59, text, fixes=[remedies.CHECK_INDICES])
        yield Clue(Cause.OTHER_PROCESS, 42, "On a card that is full already, cuBLAS has no room to start.")
    elif case.crash.says(r"cusolverDnCreate|cusparseCreate\(|ALLOC_FAILED") and kind is Kind.SOLVER:
        text = "The library failed as it took memory of its own, for which it cannot use PyTorch's cache."
        yield Clue(Cause.OTHER_PROCESS, 50, text, fixes=[remedies.EMPTY_THE_CACHE, remedies.FREE_THE_CARD])
    else:
        yield Clue(_OTHER, 51, "The message does not say that memory ran out.", fixes=[remedies.MATCH_VERSIONS])


RULES = (
    wording_names_the_cause,
    server_could_not_start,
    another_error_ended_it,
    host_refused,
    shared_memory_is_full,
    pinning_failed,
    script_has_a_bad_index,
    library_failed,
)
