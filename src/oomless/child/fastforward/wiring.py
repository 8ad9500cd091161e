"""What the rest of the rehearsal calls of the fast-forward, and what that tells the command in the end."""

import math
from dataclasses import replace

from oomless.child.device import reads
from oomless.child.fastforward import containers, extents, growth, sources
from oomless.child.fastforward.branches import branches
from oomless.child.fastforward.loaders import Rows, loaders
from oomless.child.fastforward.pacer import pacer
from oomless.child.fastforward.rises import rises
from oomless.child.fastforward.shortfalls import shortfalls
from oomless.child.process.lifecycle import lifecycle
from oomless.child.tracking.tracker import timeline
from oomless.protocol.channel import channel
from oomless.protocol.events.coverage import Covered, DataRead

FILLER_MAKERS = {
    (maker.__code__.co_filename, maker.__name__)
    for maker in (growth.filler_tensors, containers.lengthened, containers.copied)
}
row_lengths = loaders.row_lengths
_meter = timeline.new_meter()


def _tell() -> None:
    data = [
        DataRead(
            number=number,
            name=each.name,
            rows_read=min(each.rows_read, each.rows or each.rows_read),
            rows=each.rows,
            is_sampled=each.is_sampled and each.rows_read < (each.rows or each.rows_read + 1),
            is_varied=each.is_varied,
            largest_batch=list(max(extents.shapes(each.largest).values(), key=math.prod, default=())),
        )
        for number, each in enumerate(sources.all_data)
        if each.batches_run and (isinstance(each, Rows) or each.is_sampled)
    ]
    # Trainer makes its evaluation set anew for each pass.
    data = list({repr(replace(each, number=0)): each for each in data}.values())
    lines, is_short = branches.never_taken(), shortfalls.were_found
    has_stand_ins = any(each.has_stand_ins for each in sources.all_data)
    channel.emit(
        Covered(
            data=data,
            lines_not_run=lines,
            has_skipped_rises=rises.were_skipped,
            lacks_results=is_short,
            has_stand_ins=has_stand_ins,
        )
    )


def _peak_bytes() -> int:
    timeline.settle()
    return _meter.peak_bytes


def install() -> None:
    branches.peak_bytes = _peak_bytes
    reads.before_each_upload.append(shortfalls.note_upload)
    loaders.install()
    pacer.install()
    lifecycle.at_summary.append(_tell)
