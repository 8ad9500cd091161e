"""Outside services in a rehearsal: downloads are kept, and uploads succeed and do nothing.

The seal is what keeps anything from leaving. A stub is there so that the script gets through.
"""

from oomless.child.stubs import clusters, colab, commands, data, hub, import_cache, net, trackers


def install() -> None:
    """In every Python process of a rehearsal, before the script."""
    for part in (import_cache, net, hub, data, trackers, clusters, colab, commands):
        part.install()
