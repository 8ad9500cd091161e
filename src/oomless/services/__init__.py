"""Outside services in a rehearsal: downloads work and are kept, uploads succeed and do nothing."""

from collections.abc import Mapping
from pathlib import Path

from oomless.services.folders import CACHE_VARIABLE, SCRATCH_VARIABLE, cache_dir

__all__ = ["cache_dir", "environment", "install"]


def environment(env: Mapping[str, str], cache: Path, scratch: Path) -> dict[str, str]:
    """In the parent: `env` as the child needs it. `scratch` is a private folder that goes with the rehearsal."""
    return {**env, CACHE_VARIABLE: str(cache), SCRATCH_VARIABLE: str(scratch), "WANDB_MODE": "disabled"}


def install() -> None:
    """In every Python process of a rehearsal, before the script."""
