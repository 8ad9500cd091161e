"""The virtual GPU: a native library that keeps the books, and the Python that gives small tensors their values."""

from pathlib import Path

LIBRARY = Path(__file__).with_name("libvirtual_gpu.so")
