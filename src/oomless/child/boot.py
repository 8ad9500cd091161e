"""Runs at the start of every Python process of a rehearsal, from a `sitecustomize` that the parent writes."""

import atexit
import gc
import os
import sys
from typing import Any

from oomless.child import forking, stubs
from oomless.child.fastforward import rewrite
from oomless.child.integrations import hf, missing_packages, search, tunables
from oomless.child.process import ending, ranks, waiting, workers
from oomless.child.process.lifecycle import lifecycle
from oomless.child.script import user_code
from oomless.protocol import variables
from oomless.protocol.channel import channel
from oomless.protocol.plan import PLAN
from oomless.runtime.guard import everywhere, journal
from oomless.runtime.hooks.imports import run_the_users_sitecustomize, when_imported
from oomless.runtime.overrides import searches as search_settings

_TORCH_HINT = "Install the CUDA build, which needs no GPU: pip install --force-reinstall torch, from PyPI's own index."


def _on_torch(torch: Any) -> None:
    if torch.version.cuda is None:
        channel.usage_error(f"torch {torch.__version__} in {sys.prefix} was built without CUDA. {_TORCH_HINT}")
    if not hasattr(torch.library, "get_kernel"):
        channel.usage_error(
            f"torch {torch.__version__} is too old for a rehearsal. Install 2.9 or later, or name one with --python."
        )
    from oomless.child import session

    session.install()


def _on_safetensors(module: Any) -> None:
    from oomless.child.device import placeholder_safetensors

    placeholder_safetensors.patch_reader(module)


def _witness() -> journal.Witness:
    from oomless.child.integrations import guarded

    return guarded.install()


def _restart_under_the_runner() -> None:
    """Python compiles a script that it is given by itself. Ours has to, for `python train.py` within a command."""
    script = sys.argv[0]
    is_script = script not in ("", "-", "-c", "-m") and os.path.isfile(script)
    is_launcher = os.path.abspath(script).startswith(os.path.join(sys.prefix, "bin", ""))
    if is_script and not is_launcher and user_code.is_users_module("__main__", os.path.abspath(script)):
        options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, "-m", variables.RUNNER_MODULE, "script", *sys.argv])


def _collect_seldom_while_importing() -> None:
    """A fifth of the import's time goes to collections that find nothing. The script's own come as they would."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(2_000_000, middle, old)

    def collect_as_usual() -> None:
        # A full collection waits for a quarter more objects, and Python leaves the frozen ones out of that count.
        gc.set_threshold(young, middle, max(old, forking.frozen_objects() // max(4 * young * middle, 1)))

    lifecycle.at_cuda_start.append(collect_as_usual)


def start() -> None:
    _restart_under_the_runner()
    run_the_users_sitecustomize()
    _collect_seldom_while_importing()
    rewrite.install()
    waiting.install()
    stubs.install()
    when_imported("torch", _on_torch)
    when_imported("safetensors", _on_safetensors)
    tunables.install()
    missing_packages.install()
    hf.install()
    search.install()
    search_settings.install()
    journal.presence.watch_with(_witness)
    if PLAN.guard:
        everywhere.install()
    forking.install()
    ending.install()
    workers.install()
    ranks.install()
    atexit.register(lifecycle.leave)
