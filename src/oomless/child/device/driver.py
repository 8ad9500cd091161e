"""The preloaded library's own entry points."""

import ctypes

from oomless.child.device import LIBRARY

# PyDLL keeps the interpreter's lock: these calls are too short to be worth releasing it.
_library = ctypes.PyDLL(str(LIBRARY))
_launches = ctypes.c_uint64.in_dll(_library, "oomless_launches")
_workspaces = (ctypes.c_void_p * 256).in_dll(_library, "oomless_workspaces")
_contexts = ctypes.c_uint64.in_dll(_library, "oomless_contexts")

answer_reads = _library.oomless_answer_reads
answer_reads.argtypes, answer_reads.restype = [ctypes.c_bool], None
follow_collectives = _library.oomless_follow_collectives
follow_collectives.argtypes, follow_collectives.restype = [ctypes.c_bool], None
make_placeholder = _library.oomless_make_placeholder
make_placeholder.argtypes, make_placeholder.restype = [ctypes.c_void_p, ctypes.c_size_t], None
synchronize = _library.cudaDeviceSynchronize
synchronize.argtypes, synchronize.restype = [], None
read_card = _library.oomless_read_card
read_card.argtypes, read_card.restype = [], None


def launches() -> int:
    """Kernels launched so far: a measure of work that is the same on every machine."""
    return _launches.value


def has_solved() -> bool:
    """Return whether cuSOLVER or cuSPARSE has been used."""
    return ctypes.c_bool.in_dll(_library, "oomless_has_solved").value


def largest_rnn_workspace_bytes() -> int:
    return ctypes.c_size_t.in_dll(_library, "oomless_rnn_workspace_bytes").value


def workspaces() -> list[int]:
    """Addresses of the blocks that PyTorch has lent to cuBLAS."""
    return [address for address in _workspaces if address]


def devices() -> list[int]:
    """Those on which this process has a context, as CUDA numbers them."""
    bits = _contexts.value
    return [device for device in range(bits.bit_length()) if bits >> device & 1]


def count_devices() -> int:
    count = ctypes.c_int()
    _library.cudaGetDeviceCount(ctypes.byref(count))
    _library.cudaGetLastError()
    return count.value


def card_of(device: int) -> int:
    """A device's number on the machine, whatever CUDA_VISIBLE_DEVICES says. Like any CUDA call, it fixes that list."""
    return int(_library.oomless_card_of(device))


def stand_for(copies: int, card: int = -1) -> None:
    """From now on, all that this process holds on this card, or on any, counts so many times."""
    _library.oomless_stand_for(copies, card)


def allocate(size_bytes: int) -> int | None:
    """On the current device, as a library would for itself. None if there is no room."""
    address = ctypes.c_void_p()
    _library.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size_bytes))
    _library.cudaGetLastError()
    return address.value


def free(address: int) -> None:
    _library.cudaFree(ctypes.c_void_p(address))


def use_kernels_for(sm: int) -> None:
    ctypes.c_int.in_dll(_library, "oomless_kernel_sm").value = sm
