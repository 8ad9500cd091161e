"""The one set of trackers of this process. A test builds its own from their classes."""

from oomless.child.tracking.allocator import Allocator
from oomless.child.tracking.breakdown import Breakdown
from oomless.child.tracking.context import RunContext
from oomless.child.tracking.guesses import Guesses
from oomless.child.tracking.inventory import Inventory
from oomless.child.tracking.modules import ModuleCalls
from oomless.child.tracking.needless_graphs import NeedlessGraphs
from oomless.child.tracking.ooms import OomEvents
from oomless.child.tracking.phases import Phases
from oomless.child.tracking.timeline import Timeline

context = RunContext()
allocator = Allocator()
inventory = Inventory()
breakdown = Breakdown(allocator, inventory)
timeline = Timeline(allocator, breakdown)
ooms = OomEvents(allocator, timeline)
needless_graphs = NeedlessGraphs(inventory, breakdown)
modules = ModuleCalls(timeline, inventory, breakdown, needless_graphs)
phases = Phases(timeline, inventory, modules)
guesses = Guesses(timeline, modules, allocator)
