"""Single operators on shapes from well-known models: `operators.py GROUP`."""

import functools
import itertools
import sys

import torch
from measuring import TYPES, convolution, measure, rand, recurrence
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def integers(most, *shape):
    return torch.randint(most, shape, device="cuda")


# Batch, channels in and out, the input's size, the kernel's, stride, dilation, groups, and whether it is transposed.
CONVOLUTIONS = [
    (64, 3, 64, (224, 224), 7, 2, 1, 1, False),
    (32, 3, 64, (224, 224), 3, 1, 1, 1, False),
    (32, 3, 768, (224, 224), 16, 16, 1, 1, False),
    (32, 64, 64, (224, 224), 3, 1, 1, 1, False),
    (64, 64, 64, (56, 56), 3, 1, 1, 1, False),
    (64, 64, 256, (56, 56), 1, 1, 1, 1, False),
    (64, 256, 64, (56, 56), 1, 1, 1, 1, False),
    (64, 256, 512, (56, 56), 1, 2, 1, 1, False),
    (64, 128, 128, (56, 56), 3, 2, 1, 1, False),
    (64, 256, 256, (14, 14), 3, 1, 1, 1, False),
    (64, 512, 512, (7, 7), 3, 1, 1, 1, False),
    (64, 256, 256, (28, 28), 3, 1, 1, 32, False),
    (64, 144, 144, (56, 56), 3, 1, 1, 144, False),
    (32, 96, 96, (56, 56), 7, 1, 1, 96, False),
    (4, 2048, 256, (64, 64), 3, 1, 12, 1, False),
    (2, 128, 128, (512, 512), 3, 1, 1, 1, False),
    (2, 128, 3, (512, 512), 3, 1, 1, 1, False),
    (8, 1280, 1280, (16, 16), 3, 1, 1, 1, False),
    (16, 1, 32, (256, 256), 5, 1, 1, 1, False),
    (16, 30, 50, (100, 100), 5, 1, 1, 1, False),
    (16, 256, 128, (64, 64), 4, 2, 1, 1, True),
    (8, 128, 64, (128, 128), 2, 2, 1, 1, True),
    (8, 1, 512, (160_000,), 10, 5, 1, 1, False),
    (8, 512, 512, (32_000,), 3, 2, 1, 1, False),
    (8, 80, 768, (3000,), 3, 1, 1, 1, False),
    (8, 768, 768, (500,), 128, 1, 1, 16, False),
    (8, 256, 128, (4000,), 16, 8, 1, 1, True),
    (2, 1, 32, (96, 96, 96), 3, 1, 1, 1, False),
    (2, 32, 32, (96, 96, 96), 3, 1, 1, 1, False),
    (8, 64, 128, (16, 56, 56), 3, 2, 1, 1, False),
    (2, 64, 32, (48, 48, 48), 2, 2, 1, 1, True),
]


def convolutions():
    for shape, kind, is_channels_last in itertools.product(CONVOLUTIONS, TYPES, (False, True)):
        if len(shape[3]) > 1 or not is_channels_last:
            convolution(*shape, kind, is_channels_last)


def recurrences():
    shapes = [(100, 32, 256, 512), (200, 32, 256, 512), (100, 64, 256, 512), (100, 32, 1024, 512), (100, 32, 256, 1024)]
    shapes += [(1000, 8, 80, 320), (20, 512, 300, 100)]
    options = [{"num_layers": layers} for layers in (1, 2, 4)] + [{"num_layers": 4, "dropout": 0.1}]
    options += [{"num_layers": layers, "bidirectional": True} for layers in (1, 3)]
    for cell, (length, batch, width, hidden), kind in itertools.product(
        (nn.LSTM, nn.GRU, nn.RNN), shapes, ("fp32", "fp16")
    ):
        for settings in options + ([{"num_layers": 2, "proj_size": 64}] if cell is nn.LSTM else []):
            modes = ("training", "inference", "packed") if (length, batch) == (100, 32) else ("training",)
            recurrence(cell, length, batch, width, hidden, kind, settings, modes)


def attention():
    kernels = {"default": None, "cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    kernels["efficient"] = SDPBackend.EFFICIENT_ATTENTION
    shapes = [
        (8, 12, 12, 512, 512, 64),
        (2, 32, 8, 4096, 4096, 128),
        (1, 8, 1, 8192, 8192, 256),
        (16, 8, 8, 4096, 77, 40),
    ]
    shapes += [(32, 32, 8, 1, 2048, 128), (4, 16, 16, 1001, 1001, 64)]
    for (batch, heads, shared, queries, keys, width), kernel, form in itertools.product(
        shapes, kernels, ("plain", "causal", "masked", "dropout")
    ):
        if (kernel, form) == ("flash", "masked") or (form == "causal" and queries != keys):
            continue
        if kernel == "cudnn" and (width > 128 or queries == 1):
            continue
        shared = heads if kernel == "efficient" else shared
        query = rand(batch, heads, queries, width, dtype=torch.bfloat16)
        key, value = (rand(batch, shared, keys, width, dtype=torch.bfloat16) for _ in range(2))
        mask = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device="cuda") if form == "masked" else None
        call = functools.partial(
            functional.scaled_dot_product_attention, is_causal=form == "causal", enable_gqa=shared != heads
        )
        call = sdpa_kernel(kernels[kernel])(call) if kernels[kernel] else call
        name = f"{kernel} attention, {form}, {batch} × {heads}/{shared} heads × {queries} × {keys} × {width}"
        measure(name, call, query, key, value, mask, 0.1 if form == "dropout" else 0.0)


def solvers():
    square = ("inv", "cholesky", "eigh", "eigvalsh", "slogdet", "matrix_exp", "lu_factor")
    shapes = [(512, 512), (1024, 1024), (2048, 2048), (256, 16, 16), (16, 256, 256), (4096, 256), (256, 4096)]
    for shape, name in itertools.product(shapes, (*square, "qr", "svd", "svdvals", "pinv")):
        matrix = rand(*shape, grad=False)
        if shape[-1] == shape[-2]:
            matrix = matrix @ matrix.mT + shape[-1] * torch.eye(shape[-1], device="cuda")
        elif name in square:
            continue
        options = {"full_matrices": False} if name == "svd" else {}
        measure(f"{name} of {shape}", functools.partial(getattr(torch.linalg, name), **options), matrix)
    for shape, name in itertools.product(
        [(4096, 512), (4096, 400), (64, 160_000), (1024, 1009), (8, 2**20)], ("fft", "rfft")
    ):
        measure(f"{name} of {shape}", getattr(torch.fft, name), rand(*shape))
    for shape in [(64, 256, 256), (16, 32, 85, 85), (4, 1024, 1024)]:
        measure(f"rfft2 of {shape}", torch.fft.rfft2, rand(*shape))
    for rows, stored in [(10_000, 200_000), (200_000, 200_000), (50_000, 200_000)]:
        places = torch.randint(rows, (2, stored // 2)).cuda()
        graph = torch.sparse_coo_tensor(places, rand(stored // 2, grad=False), (rows, rows)).coalesce()
        measure(f"sparse product of {rows} rows", torch.sparse.mm, graph, rand(rows, 64))


def small_matrices():
    for batch, side, name in itertools.product((64, 4096), (3, 8, 16, 32, 33, 64), ("eigh", "svd", "inv", "qr")):
        matrix = rand(batch, side, side, grad=False)
        matrix = matrix @ matrix.mT + side * torch.eye(side, device="cuda")
        measure(f"{name} of {tuple(matrix.shape)}", getattr(torch.linalg, name), matrix)
        if name == "eigh":
            measure(f"{name} of {tuple(matrix.shape)}, float64", torch.linalg.eigh, matrix.double())
    for shape in [(128, 128), (4096, 4096), (16384, 64), (64, 16384), (1024, 8192), (8192, 1024)]:
        measure(f"qr of {shape}", torch.linalg.qr, rand(*shape, grad=False))
    for shape in [(16384, 64), (64, 16384), (512, 8192), (8192, 512)]:
        measure(f"svd of {shape}", functools.partial(torch.linalg.svd, full_matrices=False), rand(*shape, grad=False))


def counts():
    """Their kernels size the result by what they count, so a rehearsal cannot run them. Here all values differ."""
    kinds = (torch.int64, torch.int32, torch.float32)
    for size, kind, inverse, counted in itertools.product((2**21, 2**23), kinds, (False, True), (False, True)):
        values, options = torch.arange(size, device="cuda", dtype=kind), (inverse, counted)
        name = f"of {size} in {kind}{', inverse' * inverse}{', counts' * counted}"
        measure(f"unique {name}", torch.unique, values, True, *options)
        measure(f"unique_consecutive {name}", torch.unique_consecutive, values, *options)
        measure(f"unique rows {name}", torch.unique, values.view(-1, 4), True, *options, 0)
        measure(f"unique columns {name}", torch.unique, values.view(2, -1), True, *options, 1)
    for shape in [(2**24,), (4096, 4096), (64, 512, 512)]:
        measure(f"nonzero of {shape}", torch.nonzero, rand(*shape, grad=False))
        measure(f"nonzero of {shape}, transposed", torch.nonzero, rand(*shape, grad=False).transpose(0, -1))
    for width in ((), (16,)):
        places = torch.arange(2**22, device="cuda").view(2, -1)
        sparse = torch.sparse_coo_tensor(places, rand(2**21, *width, grad=False), (2**22, 2**22, *width))
        measure(f"coalesce of rows of {width}", sparse.coalesce)


def others():
    logits, flat, image = rand(512, 32_000), rand(2**24), rand(32, 64, 128, 128)
    ids, places = integers(32_000, 64, 512), integers(2**24, 2**22)
    last = image.detach().to(torch.float16, memory_format=torch.channels_last).requires_grad_()
    calls = {
        "sort of rows": lambda: logits.sort(),
        "sort": lambda: flat.sort(),
        "argsort of integers": lambda: places.argsort(),
        "topk of rows": lambda: logits.topk(50),
        "topk": lambda: flat.topk(100_000),
        "kthvalue": lambda: logits.kthvalue(100),
        "median": lambda: flat.median(),
        "quantile": lambda: logits.quantile(0.9, dim=1),
        "cumsum": lambda: flat.cumsum(0),
        "cumsum of rows": lambda: logits.cumsum(1),
        "sum": lambda: flat.sum(),
        "sum of columns": lambda: logits.view(-1, 250).sum(0),
        "variance": lambda: image.var((0, 2, 3)),
        "multinomial": lambda: logits.detach().softmax(1).multinomial(1),
        "randperm": lambda: torch.randperm(2**22, device="cuda"),
        "unique": lambda: torch.arange(2**22, device="cuda").unique(return_inverse=True),
        "nonzero": lambda: flat.nonzero(),
        "masked_select": lambda: flat.masked_select(flat < 100),
        "masked_scatter": lambda: flat.masked_scatter(flat < 100, flat),
        "index": lambda: flat[places],
        "index_put": lambda: flat.index_put((places,), flat[: 2**22], accumulate=True),
        "index_add": lambda: flat.index_add(0, places, flat[: 2**22]),
        "bincount": lambda: ids.flatten().bincount(minlength=32_000),
        "embedding": lambda: functional.embedding(ids, logits.view(32_000, 512)),
        "embedding of few": lambda: functional.embedding(ids % 2, logits.view(32_000, 512)),
        "embedding_bag": lambda: functional.embedding_bag(ids, logits.view(32_000, 512)),
        "cross_entropy": lambda: functional.cross_entropy(logits, ids[0], label_smoothing=0.1),
        "cdist": lambda: torch.cdist(flat[: 2**20].view(-1, 256), flat[: 2**20].view(-1, 256)),
        "layer_norm": lambda: functional.layer_norm(image, (128,), flat[:128], flat[:128]),
        "rms_norm": lambda: functional.rms_norm(image, (128,), flat[:128]),
        "group_norm": lambda: nn.GroupNorm(8, 64).cuda()(image),
        "instance_norm": lambda: nn.InstanceNorm2d(64, affine=True).cuda()(image),
        "batch_norm": lambda: nn.BatchNorm2d(64).cuda()(image),
        "batch_norm, channels last": lambda: nn.BatchNorm2d(64).cuda()(last),
        "max_pool": lambda: functional.max_pool2d(image, 3, 2),
        "interpolate": lambda: functional.interpolate(image, scale_factor=2, mode="bilinear"),
        "grid_sample": lambda: functional.grid_sample(image, rand(32, 128, 128, 2), align_corners=True),
        "half product": lambda: logits.half() @ logits.half().T,
        "stft": lambda: torch.stft(flat.view(64, -1), 400, 160, window=flat[:400].detach(), return_complex=True),
    }
    for frames, longest, kind in itertools.product((200, 800), (20, 90), (torch.int32, torch.int64)):
        device = "cpu" if kind is torch.int32 else "cuda"  # the first is cuDNN's
        targets = torch.randint(1, 50, (32 * longest,), dtype=kind).to(device)
        lengths = [[length] * 32 for length in (frames, longest)]
        scores = rand(frames, 32, 50).log_softmax(2)
        calls[f"ctc_loss of {frames} × {longest}, {kind}"] = functools.partial(
            functional.ctc_loss, scores, targets, *lengths
        )
    for name, call in calls.items():
        logits.grad = flat.grad = image.grad = last.grad = None
        measure(name, call)


GROUPS = convolutions, recurrences, attention, solvers, small_matrices, counts, others
{group.__name__: group for group in GROUPS}[sys.argv[1]]()
