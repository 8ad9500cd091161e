"""`datasets`: the user's caches are read, and sound results are kept in ours for the next check."""

import atexit

from oomless.child.imports import when_imported
from oomless.services.data import mapped, prepared, rubbish


def install() -> None:
    atexit.register(rubbish.tell_later_processes)
    when_imported("datasets.builder", prepared.patch_builder)
    when_imported("datasets.load", prepared.patch_offline_lookup)
    when_imported("datasets.packaged_modules.cache.cache", prepared.patch_offline_builder)
    when_imported("datasets.arrow_dataset", mapped.patch_dataset)
