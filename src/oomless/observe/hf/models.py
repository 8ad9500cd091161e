"""Loading, saving and generating with a pretrained model."""

import functools
from typing import Any

import torch

from oomless.child.imports import when_imported
from oomless.child.patching import around
from oomless.observe import census, context, inventory, phases, timeline
from oomless.virtual_gpu import reads, shadows

_ANY_LENGTH = 1 << 30


def _follow_generation(module: Any) -> None:
    @around(module.GenerationMixin, "generate")
    def generate(stock: Any, *args: Any, **kwargs: Any) -> Any:
        usual = reads.integer_stand_in
        try:
            return phases.call_during("generate", stock, *args, **kwargs)
        finally:
            reads.integer_stand_in = usual

    if hasattr(module.GenerationMixin, "_beam_search_has_unfinished_sequences"):

        def goes_on(can_improve: Any, is_finished: Any, must_stop: Any, *unused: Any, **more: Any) -> Any:
            """Scores are unknown, so only the length limit ends the search."""
            if not shadows.is_known(must_stop) or not must_stop.all():
                return True
            reads.integer_stand_in = _ANY_LENGTH  # it now reads the longest beam's length, to cut the result to that
            return False

        module.GenerationMixin._beam_search_has_unfinished_sequences = staticmethod(goes_on)


def _follow_caches(module: Any) -> None:
    @around(module.Cache, "__init__")
    def construct(stock: Any, cache: Any, *args: Any, **kwargs: Any) -> None:
        stock(cache, *args, **kwargs)
        inventory.caches.add(cache)


def install(module: Any) -> None:
    when_imported("transformers.generation.utils", _follow_generation)
    when_imported("transformers.cache_utils", _follow_caches)
    stock_load = module.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: Any, *args: Any, **kwargs: Any) -> Any:
        timeline.enter("load")
        census.mark("load", id(cls))
        context.is_loading_pretrained = True
        try:
            model = stock_load(cls, *args, **kwargs)
        finally:
            context.is_loading_pretrained = False
        timeline.enter("load")
        if isinstance(model, torch.nn.Module):
            inventory.note_model(model)
        return model

    from_pretrained.__doc__ = stock_load.__doc__
    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    around(module.PreTrainedModel, "save_pretrained")(functools.partial(phases.call_during, "save"))
