"""The versions of torch and its libraries in which rows are rehearsed, and the environments that hold them."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

WORK = Path("~/.cache/oomless-accuracy").expanduser()
CURRENT = "current"  # the environment that runs the benchmark
# By the transformers of the rows: the stack whose torch is borrowed, which saves 6 GB, and what is installed over it.
# The rows of 4.x, 5.8.1 and 5.12.1 were measured on a torch from 2.1 to 2.8, which is too old to be rehearsed.
STACKS = {
    "4.57.6": (None, ["torch==2.9.1", "bitsandbytes", "peft"]),
    "4.35.2": ("4.57.6", ["accelerate==0.24.1"]),
    "4.45.2": ("4.57.6", ["accelerate==1.0.1", "peft==0.12.0"]),
    "4.46.0": ("4.57.6", ["accelerate==1.0.1"]),
    "4.48.1": ("4.57.6", ["accelerate==1.0.1", "peft==0.13.2"]),
    "4.51.3": ("4.57.6", ["accelerate==1.6.0"]),
    "4.55.4": ("4.57.6", ["accelerate==1.11.0"]),
    "5.0.0": (None, ["torch==2.10.0", "peft==0.19.1", "bitsandbytes==0.50.2"]),
    "5.8.1": ("5.0.0", ["bitsandbytes==0.49.2"]),
    "5.12.1": ("5.0.0", []),
    "5.17.0": (CURRENT, ["peft==0.20.0"]),
}
# A rehearsal cannot keep the bytecode that it compiles, and compiling all of torch takes minutes.
_WARM_UP = """
import bitsandbytes, torch._dynamo, torch.distributed.fsdp, transformers
for name in ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3_5ForCausalLM", "GPT2LMHeadModel"):
    getattr(transformers, name, None)
"""


def own_to(row: dict) -> str:
    """The nearest to the row's own versions where it names them, and otherwise the current ones."""
    return row["transformers"] if row["transformers"] in STACKS else CURRENT


def _packages_of(python: str) -> Path:
    base = Path(python).parent.parent
    return Path(sysconfig.get_path("purelib", vars=None if python == sys.executable else {"base": base}))


def python_of(stack: str, work: Path) -> str:
    """Makes the stack's environment, the first time."""
    if stack == CURRENT:
        return sys.executable
    lender, others = STACKS[stack]
    folder, packages = work / f"transformers-{stack}", [f"transformers=={stack}", *others]
    python, stamp = str(folder / "bin" / "python"), folder / "installed.txt"
    borrowed = str(_packages_of(python_of(lender, work))) if lender else ""
    wanted = "\n".join([*packages, borrowed])
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Installing {' '.join(packages)} in {folder}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    (_packages_of(python) / "borrowed.pth").write_text(borrowed)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
    subprocess.run([python, "-c", _WARM_UP], check=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
    stamp.write_text(wanted)
    return python
