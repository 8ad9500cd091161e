"""The ways in which a failure is worded, and what each one means.

Terminals and forums wrap a message anywhere, even inside a number. So it is sought in squeezed text: in lower case, and
without white space or Markdown's marks.
"""

from dataclasses import dataclass
from enum import Enum, auto

IGNORED = " \t\r\n*`\\"
_SQUEEZE = str.maketrans("", "", IGNORED)


def squeezed(text: str) -> str:
    return text.lower().translate(_SQUEEZE)


class Kind(Enum):
    """Where one crash prints several, the earliest in this list says most about it."""

    ALLOCATOR = auto()
    HOST_ALLOCATOR = auto()
    RAY_NODE = auto()
    SHARED_MEMORY = auto()
    NO_ROOM_FOR_CACHE = auto()
    NO_ROOM_AT_START = auto()
    NO_ROOM_FOR_WEIGHTS = auto()
    DUPLICATE_GPU = auto()
    BAD_INDEX = auto()
    OVERFLOW = auto()
    KERNEL_LIMIT = auto()
    NO_BATCH_FITS = auto()
    NCCL_MEMORY = auto()
    OLD_RUNTIME = auto()
    RUNTIME = auto()
    OTHER_FRAMEWORK = auto()
    BARE = auto()
    OTHER_LIBRARY = auto()
    ALLOCATOR_ASSERT = auto()
    HOST_LIMIT = auto()
    BAD_ACCESS = auto()
    CUBLAS = auto()
    CUDNN_WORKSPACE = auto()
    CUDNN = auto()
    SOLVER = auto()
    TIME_LIMIT = auto()
    KILLED = auto()
    WORKER_LOST = auto()
    NCCL = auto()
    ALLOCATOR_WARNING = auto()
    OTHER_ERROR = auto()


@dataclass(frozen=True)
class Wording:
    kind: Kind
    meaning: str
    phrases: tuple[str, ...]
    line: str = ""  # a pattern that the line has to match as well, where the phrases are everyday words


# An allocator's figures begin with one of these, unless the message was cut.
OPENINGS = ("Tried to allocate", "MPS backend out of", "Allocation on device", "Invalid buffer size")
_RAM_RAN_OUT = "The machine's own RAM ran out, and not the card's memory."
WORDINGS = (
    Wording(
        Kind.ALLOCATOR,
        "PyTorch's allocator found no room on the card for one more tensor.",
        (*OPENINGS, "total capac", "already allocated", "is allocated by PyTorch", "reserved in total"),
    ),
    Wording(
        Kind.HOST_ALLOCATOR,
        _RAM_RAN_OUT,
        (
            "DefaultCPUAllocator",
            "posix_memalign(",
            "Torch: not enough memory",
            "Cannot allocate memory",
            "std::bad_alloc",
            "HOST_ALLOCATION_FAILED",
            "paging file is too small",
        ),
        line=r"^(?!.*(NCCL|ibv_|CUDA error))",
    ),
    Wording(Kind.HOST_ALLOCATOR, _RAM_RAN_OUT, ("MemoryError",), line=r"\b(_Array|Arrow)?MemoryError"),
    Wording(
        Kind.RAY_NODE,
        "Ray ended the task because the machine's own RAM was nearly full. This is not about the card.",
        ("node running low on memory", "due to memory pressure", "RayOutOfMemory", "of the memory on node"),
    ),
    Wording(
        Kind.SHARED_MEMORY,
        "DataLoader workers hand their batches over through shared memory (/dev/shm), and that is full.",
        ("Bus error", "insufficient shared memory", "out of shared memory", "to file </torch_", "allocate shared mem"),
    ),
    Wording(
        Kind.NO_ROOM_FOR_CACHE,
        "The inference server loaded the model, and has too little of the card left for its key-value cache.",
        (
            "memory for the cache blocks",
            "can be stored in KV cache",
            "than the available KV cache",
            "increase --mem-fraction-static",
        ),
    ),
    Wording(
        Kind.NO_ROOM_AT_START,
        "The inference server found less of the card free than it was told to take.",
        ("less than desired GPU memory",),
    ),
    Wording(
        Kind.NO_ROOM_FOR_WEIGHTS,
        "The weights do not all fit on the card, so the loader would have left some on the host or on disk.",
        ("dispatched on the CPU or the disk", "offload the whole model to", "has some modules offloaded to"),
    ),
    Wording(Kind.DUPLICATE_GPU, "NCCL found two ranks of the job on one card.", ("Duplicate GPU detected",)),
    Wording(
        Kind.BAD_INDEX,
        "A kernel's own check failed, nearly always on an index out of range. Every CUDA call after it fails too, "
        "under whatever name.",
        ("device-side assert triggered", "srcIndex < srcSelectDimSize", "t < n_classes", "], thread: ["),
    ),
    Wording(Kind.OVERFLOW, "A tensor was asked for whose size does not fit in 64 bits.", ("calculation overflowed",)),
    Wording(
        Kind.KERNEL_LIMIT,
        "A kernel wants more on-chip memory or registers than this kind of card has. Its main memory is not full.",
        ("out of resource: shared memory", "too many resources requested"),
    ),
    Wording(
        Kind.NO_BATCH_FITS,
        "Accelerate halved the batch after each out-of-memory error, and even a batch of one did not fit.",
        ("No executable batch size",),
    ),
    Wording(
        Kind.NCCL_MEMORY,
        "NCCL found no room on the card for its buffers, which lie outside PyTorch's allocator.",
        ("Cuda failure 2 'out of", "Cuda failure 'out of", "Failed to CUDA calloc"),
    ),
    Wording(
        Kind.OLD_RUNTIME,
        "The card is full. Old versions of PyTorch give no figures.",
        ("runtime error (2)", "error=2 : out of memory"),
    ),
    Wording(
        Kind.RUNTIME,
        "A CUDA call outside PyTorch's allocator found no room, so there are no figures. CUDA reports late, and the "
        "line shown may be innocent.",
        (
            "error: out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "cudaErrorMemoryAllocation",
            "Error 2: out of memory",
            "with error out of memory",
        ),
    ),
    Wording(
        Kind.OTHER_FRAMEWORK,
        "TensorFlow or JAX found no room on the card. The causes below are worded for PyTorch.",
        ("OOM when allocating tensor", "RESOURCE_EXHAUSTED: Out of"),
    ),
    Wording(
        Kind.BARE,
        "PyTorch's allocator found no room on the card. The figures that follow this message are missing.",
        (
            "CUDA out of memory",
            "CUDA: out of memory",
            "CUDA OOM",
            "HIP out of memory",
            "PU out of memory",
            "OutOfMemoryError",
        ),
    ),
    Wording(
        Kind.OTHER_LIBRARY,
        "A library that allocates for itself, outside PyTorch's allocator, found no room on the card.",
        (
            "out of memory",
            "OUT_OF_DEVICE_MEMORY",
            "ErrorOutOfMemory",
            "DEVICE_ALLOCATION_FAILED",
            "Failed to allocate memory for",
        ),
        line=r"(?i)^(?=.*(cuda|cumem|cudnn|cupy|hip|gpu|device|vram|onnx))(?!.*(warning|\bif\b|avoid)).*(error|fail)",
    ),
    Wording(
        Kind.ALLOCATOR_ASSERT,
        "PyTorch's allocator broke down, as it does when the card is full and it cannot put its usual message "
        "together: on MIG and Jetson, or with expandable segments.",
        ("NVML_SUCCESS ==", "!handles_.at(i)", "error: device not ready"),
    ),
    Wording(
        Kind.HOST_LIMIT,
        "The system ended the job for using more RAM than the machine or its container allows.",
        ("OOMKilled", "oom-kill", "oom_kill", "memory: Kill", "job memory limit", "all available RAM"),
        line=r"(?i)^(?!.*OOMKilled\W+false)",
    ),
    Wording(
        Kind.BAD_ACCESS,
        "A kernel read or wrote outside its tensors, or could not run at all. The card is not full.",
        ("illegal memory access", "misaligned address", "unspecified launch failure", "no kernel image is"),
    ),
    Wording(
        Kind.CUBLAS,
        "cuBLAS failed. Either it had no room on the card, or an earlier kernel failed and this is the first call to "
        "notice.",
        ("CUBLAS_STATUS_", "cublas runtime error"),
    ),
    Wording(
        Kind.SOLVER,
        "cuSOLVER, cuSPARSE or cuFFT failed. Each does so on a full card, but also on NaNs or unfit sizes.",
        ("CUSOLVER_STATUS_", "CUSPARSE_STATUS_", "CUFFT_ALLOC_FAILED", "CUFFT_INTERNAL_ERROR"),
    ),
    Wording(
        Kind.CUDNN_WORKSPACE,
        "cuDNN found no way to run a layer, most often because the card has no room for its workspace.",
        ("CUDNN_STATUS_ALLOC_FAILED", "a valid cuDNN algorithm", "unable to find an engine"),
    ),
    Wording(
        Kind.CUDNN,
        "cuDNN failed. It does so on a full card, but also on a tensor of over 2³¹ elements, after a failed kernel, "
        "and where versions do not match.",
        ("CUDNN_STATUS_",),
        line=r"^(?!.*Warning)",
    ),
    Wording(Kind.TIME_LIMIT, "The scheduler ended the job.", ("DUE TO TIME LIMIT", "DUE TO PREEMPTION")),
    Wording(
        Kind.KILLED,
        "The process was ended from outside with signal 9. That is how the kernel or a container ends one that uses "
        "too much RAM. A full card gives a Python error instead.",
        ("Killed", "SIGKILL", "Signal 9", "code: -9", "code = -9", "code -9", "code 137", "code: 137", "status 137"),
        line=r"(^|\d |: |\])Killed\b|zsh: killed|(?<!via )(?<!via Signals\.)\bSIGKILL\b|[Ss]ignal 9\b|(-9|137)\b",
    ),
    Wording(
        Kind.WORKER_LOST,
        "A DataLoader worker ended without a word.",
        (") exited unexpectedly", "by signal: Terminated", "by signal: Aborted"),
    ),
    Wording(
        Kind.NCCL,
        "This rank lost touch with another. That is what the survivors print when one rank fails, from lack of memory "
        "or anything else.",
        ("collective operation timeout", "NCCL error", "ncclUnhandledCudaError", "NCCL communicator was aborted"),
    ),
    Wording(
        Kind.ALLOCATOR_WARNING,
        "The card was full, so PyTorch gave back its cached blocks and tried again. This warning alone is no failure, "
        "but the run is close to one.",
        ("allocation failed with OOM",),
    ),
)
PHRASES = {squeezed(phrase): wording for wording in WORDINGS for phrase in wording.phrases}
OTHER_ERROR = Wording(Kind.OTHER_ERROR, "This error does not say that memory ran out.", ())

# The card was full, though the message may not say how.
CARD_IS_FULL = {
    Kind.ALLOCATOR,
    Kind.NO_BATCH_FITS,
    Kind.NCCL_MEMORY,
    Kind.OLD_RUNTIME,
    Kind.RUNTIME,
    Kind.OTHER_FRAMEWORK,
    Kind.BARE,
    Kind.OTHER_LIBRARY,
    Kind.ALLOCATOR_ASSERT,
    Kind.ALLOCATOR_WARNING,
}
# These count only where the log has no other error.
ASIDES = {Kind.WORKER_LOST, Kind.NCCL, Kind.ALLOCATOR_WARNING}
CARD_MAY_BE_FULL = {Kind.CUBLAS, Kind.CUDNN_WORKSPACE, Kind.CUDNN, Kind.SOLVER}
