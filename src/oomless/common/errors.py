"""Errors that reach the user as one message, and what we ask of other errors."""

import re
from collections.abc import Iterator

_OUT_OF_MEMORY = re.compile(
    r"\b(CUDA|HIP|XPU|MPS)\b.{0,20}out of memory"  # other back ends than CUDA have no class for it
    r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"  # cuBLAS and cuDNN allocate by themselves
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"  # from cuDNN 9
    # The allocator asks NVML who holds the card, only to word its error. On a MIG slice NVML may refuse.
    r"|NVML_SUCCESS == .{1,90}INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)
_MAY_BE_FULL = re.compile(
    # PyTorch swallows the error of each convolution algorithm that has no room, and says this when none is left.
    r"\b(GET|FIND) was unable to find an engine"
    # NVIDIA's libraries take memory beside PyTorch's cache at their first use, and name no cause if there is none.
    r"|\bCU[A-Z]+_(STATUS_)?(INTERNAL_ERROR|ALLOC_FAILED|NOT_INITIALIZED)\b"
)


class OomlessError(Exception):
    """A usage error or an unfit machine. The message names the cause and the way out."""

    exit_code = 2


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, then its causes, its contexts and the members of its groups."""
    waiting, seen = [error], set()
    while waiting:
        link = waiting.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            members = getattr(link, "exceptions", None)
            waiting += [link.__context__, link.__cause__, *(members if isinstance(members, tuple) else ())]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether this error says that a device is full. It needs no import of torch."""
    if not isinstance(error, RuntimeError):
        return False
    is_torchs = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return is_torchs or _OUT_OF_MEMORY.search(str(error)) is not None


def may_be_out_of_memory(error: BaseException | None) -> bool:
    """Return whether a full device is one of the causes that this error can have."""
    return is_out_of_memory(error) or (isinstance(error, RuntimeError) and bool(_MAY_BE_FULL.search(str(error))))
