"""Convolutions and RNNs of shapes that are drawn at random: `drawn.py convolutions|recurrences SEED`."""

import math
import random
import sys

from measuring import convolution, recurrence
from torch import nn

COUNT = 250
_LARGEST = 2**28  # elements in one tensor
draw = random.Random(" ".join(sys.argv[1:3]))


def channels():
    return draw.choice([1, 3, 4, 10, 21, 24, 32, 48, 50, 64, 64, 96, 100, 128, 128, 192, 256, 256, 320, 512, 768, 1024])


def draw_convolution():
    rank = draw.choice([1, 2, 2, 2, 2, 3])
    side = round(2 ** draw.uniform(*{1: (7, 16), 2: (3, 9.5), 3: (3, 7)}[rank]))
    batch, into = 2 ** draw.randrange(8), channels()
    out = draw.choice([into, into, 2 * into, channels(), channels()])
    kernel, stride = draw.choice([1, 1, 3, 3, 3, 3, 3, 4, 5, 7][: 10 if rank < 3 else 7]), draw.choice([1, 1, 1, 2])
    dilation = draw.choice([1] * 8 + [2, 4]) if stride == 1 and kernel % 2 else 1
    groups = draw.choice([1] * 6 + [math.gcd(into, out), math.gcd(into, out, 32)])
    is_transposed = stride > 1 and kernel > 1 and draw.random() < 0.4
    elements = batch * max(into, out) * (side * stride**is_transposed) ** rank
    if not 2**22 <= elements <= _LARGEST or elements * min(into, out) * kernel**rank // groups > 2**39:
        return draw_convolution()
    form = draw.choice(["fp32", "fp32", "fp16", "bf16"]), rank > 1 and draw.random() < 0.5
    return batch, into, out, (side,) * rank, kernel, stride, dilation, groups, is_transposed, *form


def draw_recurrence():
    cell, layers = draw.choice([nn.LSTM] * 3 + [nn.GRU] * 2 + [nn.RNN]), draw.choice([1, 1, 2, 2, 3, 4, 6])
    length, batch = round(2 ** draw.uniform(4, 10.5)), draw.choice([1, 4, 8, 16, 20, 32, 50, 64, 128, 256, 512, 1024])
    hidden = draw.choice([32, 50, 64, 100, 128, 200, 256, 300, 320, 512, 650, 768, 1024, 2048])
    width = draw.choice([hidden, hidden, 1, 10, 40, 80, 100, 128, 256, 300, 512, 768, 1024])
    settings = {"num_layers": layers, "bidirectional": draw.random() < 0.4}
    settings |= {"dropout": 0.1} if layers > 1 and draw.random() < 0.3 else {}
    settings |= {"proj_size": hidden // 2} if cell is nn.LSTM and draw.random() < 0.1 else {}
    if not 2**20 <= length * batch * max(width, hidden) <= _LARGEST // 8 // layers:
        return draw_recurrence()
    mode = draw.choice(["training"] * 3 + ["inference", "packed"])
    return cell, length, batch, width, hidden, draw.choice(["fp32", "fp32", "fp16"]), settings, [mode]


for _ in range(COUNT):
    if sys.argv[1] == "convolutions":
        convolution(*draw_convolution())
    else:
        recurrence(*draw_recurrence())
