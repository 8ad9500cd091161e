"""What a single operator borrows and keeps. Sizes are as requested, before any rounding."""

import json

import torch
from torch import nn
from torch.nn import functional

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def reading(call):
    """Its result, and the bytes that it took at most and kept."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    result = call()
    stats = torch.cuda.memory_stats()
    return result, [stats["requested_bytes.all.peak"] - before, stats["requested_bytes.all.current"] - before]


def measure(name, call, *inputs):
    try:
        output, (peak, kept) = reading(lambda: call(*inputs))
    except RuntimeError as error:
        print("READINGS", json.dumps({name: {"error": str(error)[:100]}}))
        return
    readings = {"peak_bytes": peak, "kept_bytes": kept}
    while isinstance(output, tuple | list):
        output = output[0]
    if output.requires_grad:
        gradient = torch.ones_like(output)
        readings["backward_bytes"] = reading(lambda: output.backward(gradient))[1][0]
    print("READINGS", json.dumps({name: readings}), flush=True)


def rand(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=grad)


def convolution(batch, into, out, size, kernel, stride, dilation, groups, is_transposed, kind, is_channels_last):
    layout = (
        (torch.channels_last, torch.channels_last_3d)[len(size) - 2] if is_channels_last else torch.contiguous_format
    )
    padding = (kernel - 1) // 2 * dilation * (kernel != stride)
    layer = getattr(nn, f"Conv{'Transpose' if is_transposed else ''}{len(size)}d")(
        into, out, kernel, stride, padding, dilation=dilation, groups=groups, bias=False
    )
    layer.to("cuda", TYPES[kind], memory_format=layout)
    inputs = rand(batch, into, *size, dtype=TYPES[kind], grad=False).to(memory_format=layout).requires_grad_()
    measure(f"{layer} on {batch} × {size}, {kind}{', channels last' if is_channels_last else ''}", layer, inputs)


def recurrence(cell, length, batch, width, hidden, kind, settings, modes):
    layer = cell(width, hidden, **settings, device="cuda", dtype=TYPES[kind])
    inputs = rand(length, batch, width, dtype=TYPES[kind])
    name = f"{layer} on {length} × {batch}, {kind}"
    if "training" in modes:
        measure(name, layer, inputs)
    if "inference" in modes:
        with torch.no_grad():
            measure(f"{name}, inference", layer.eval(), inputs)
    if "packed" in modes:
        lengths = torch.linspace(length, 1, batch).long()
        measure(f"{name}, packed", layer.train(), nn.utils.rnn.pack_padded_sequence(inputs, lengths))


torch.manual_seed(0)
functional.linear(rand(8, 8), rand(8, 8), rand(8)).sum().backward()  # cuBLAS takes its workspaces
