"""Follow calls of models: the phase that each begins, the module that is running, and what its shapes reveal."""

import contextlib
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from oomless.child.device import kernels
from oomless.child.device.kernels import Kernel
from oomless.child.script import syntax, user_code
from oomless.child.tracking.breakdown import Breakdown
from oomless.child.tracking.inventory import Inventory
from oomless.child.tracking.needless_graphs import NeedlessGraphs
from oomless.child.tracking.tensors import block_of, tensors_in
from oomless.child.tracking.timeline import Timeline
from oomless.common.source_line import SourceLine
from oomless.runtime.hooks.patching import around, relay

_EVALUATING = re.compile(r"(^|_)(eval|val|test|predict|infer|estimate)", re.IGNORECASE)
_FEWEST_WORDS = 4000  # in a vocabulary
_FEWEST_KEYS = 16  # in a row of attention scores


def has_weights(model: Any) -> bool:
    return next(model.parameters(), None) is not None


def _has_trained_weights(model: Any) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def _last_linear(model: Any) -> Any:
    """Search from the end: every adapter of low rank asks, at each of its calls."""
    children = (child for child in reversed(model._modules.values()) if child is not None)
    found = next((linear for child in children if (linear := _last_linear(child)) is not None), None)
    return model if found is None and isinstance(model, torch.nn.Linear) else found


class ModuleCalls:
    def __init__(
        self, timeline: Timeline, inventory: Inventory, breakdown: Breakdown, needless_graphs: NeedlessGraphs
    ) -> None:
        self._timeline, self._inventory, self._breakdown, self._needless_graphs = (
            timeline,
            inventory,
            breakdown,
            needless_graphs,
        )
        self.running: list[Any] = []  # from the outermost in
        # Set by a framework's adapter, which knows better than we can guess.
        self.declared_phase: str | None = None
        self.is_recording_in_evaluation = False
        self.input_shapes: list[tuple[int, ...]] = []  # of the latest call of a model
        self._step_in_batch: tuple[str, int | None] | None = None
        self.output_bytes: dict[str, int] = {}  # of the latest evaluation batch, by the output's name
        # Of the latest inputs, by phase and model: a generator's noise says nothing of a critic's pictures.
        self._lengths: defaultdict[tuple[str, int], deque[int]] = defaultdict(lambda: deque(maxlen=64))
        self.earlier_lengths: list[int] = []  # of the inputs that the latest model had before
        self.listed_inputs = 0  # in the latest call, if its batch is a list of tensors
        self.call_site: SourceLine | None = None  # the user's line that called the model
        self.before_each_step: list[Callable[[str], None]] = []  # given the phase that it begins with
        # Given the calling frame, the model or None for a backward pass, and the inputs.
        self.before_each_use: list[Callable[[FrameType, Any, Sequence[Tensor]], None]] = []
        self._trained: set[int] = set()  # models that have run with gradients on
        self._vocabularies: set[int] = set()

    def _guess_phase(self, model: Any) -> str:
        for frame in user_code.frames():
            filename = frame.f_code.co_filename
            loops = syntax.loops_around(filename, frame.f_lineno)
            if loops and syntax.trains(loops[0], user_code.trees[filename]):
                # Between steps, the model that trains is evaluated without gradients. A teacher does not train.
                is_between_steps = (
                    self._timeline.tally.backwards and (self._step_in_batch or ("evaluate",))[0] == "evaluate"
                )
                is_trying = is_between_steps and not torch.is_grad_enabled() and id(model) in self._trained
                return "evaluate" if is_trying else "forward"
            if _EVALUATING.search(frame.f_code.co_name) and "train" not in frame.f_code.co_name:
                return "evaluate"
            if loops and (self._timeline.tally.backwards or not model.training):
                return "evaluate"
            if loops:
                break
        return "forward" if torch.is_grad_enabled() else "evaluate"

    def _begin(self, model: Any, inputs: list[Tensor], first: Any) -> None:
        phase = self.declared_phase or self._guess_phase(model)
        self._timeline.settle()
        if not has_weights(model):  # a loss function, say: part of the step that is under way
            return
        # Several calls in one training step, as of a teacher and its student, are counted together.
        if phase != "forward" or self._step_in_batch != (phase, self._timeline.position.batch):
            self._step_in_batch = phase, self._timeline.position.batch
            self._needless_graphs.begin_step()
            for hook in self.before_each_step:
                hook(phase)
            self._breakdown.begin_step({block_of(tensor) for tensor in inputs if not tensor.requires_grad})
        self._inventory.note_use(model)
        self._timeline.enter(phase)
        self.call_site = user_code.here()
        if phase == "forward" and torch.is_grad_enabled() and _has_trained_weights(model):
            self._trained.add(id(model))
            self._needless_graphs.note_call(model, inputs, self.call_site)
        self.input_shapes = [tuple(tensor.shape) for tensor in inputs]
        self.listed_inputs = len(first) if type(first) in (list, tuple) and all(map(torch.is_tensor, first)) else 0
        self.earlier_lengths[:] = self._lengths[phase, id(model)]
        self._lengths[phase, id(model)].append(self.input_length())
        self.is_recording_in_evaluation = (
            phase == "evaluate" and torch.is_grad_enabled() and _has_trained_weights(model)
        )

    @contextlib.contextmanager
    def declaring(self, phase: str) -> Iterator[None]:
        """Take every call of a model within this block to begin that phase."""
        before, self.declared_phase = self.declared_phase, phase
        try:
            yield
        finally:
            self.declared_phase = before

    def note_use(self, model: Any, inputs: Sequence[Tensor] = ()) -> None:
        if user_code.may_take_the_card(is_training=model is None):
            for hook in self.before_each_use:
                hook(sys._getframe(1), model, inputs)

    def input_length(self) -> int:
        return max((size for shape in self.input_shapes for size in shape[1:] or shape), default=0)

    def end_step(self) -> None:
        self._step_in_batch = None

    def _is_last(self, linear: Any) -> bool:
        return _last_linear((self.running or [linear])[0]) is linear

    def _note_head(self, linear: Any, args: tuple[Any, ...]) -> None:
        if not args or not isinstance(args[0], Tensor) or self._breakdown.logits is not None:
            return
        if linear.out_features in self._vocabularies or (
            linear.out_features > 16 * linear.in_features and self._is_last(linear)
        ):
            self._breakdown.note_logits(args[0].numel() // linear.in_features, linear.out_features)

    def _note_outputs(self, outputs: dict[str, Any]) -> None:
        self.output_bytes.clear()
        self.output_bytes.update({str(key): sum(t.nbytes for t in tensors_in(part)) for key, part in outputs.items()})

    def _follow_calls(self) -> None:
        original, main_thread = torch.nn.Module.__call__, threading.get_ident()
        position, mark, Linear, Embedding = (
            self._timeline.position,
            self._breakdown.mark,
            torch.nn.Linear,
            torch.nn.Embedding,
        )

        @relay
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(module, *args, **kwargs)
            if not self.running:
                # Checkpointing calls layers again from autograd's thread, and a transform may be a module on the host.
                is_the_scripts = threading.get_ident() in (main_thread, user_code.script_thread.ident)
                if not is_the_scripts or not torch.cuda.is_initialized():
                    return original(module, *args, **kwargs)
                inputs = list(tensors_in([args, kwargs], 3))
                if not inputs and not getattr(next(module.parameters(), None), "is_cuda", False):
                    return original(module, *args, **kwargs)
                if has_weights(module):
                    self.note_use(module, inputs)
                self._begin(module, inputs, args[0] if args else None)
                del inputs
            if isinstance(module, Linear) and module.out_features >= _FEWEST_WORDS:
                self._note_head(module, args)
            elif isinstance(module, Embedding):
                self._vocabularies.add(module.num_embeddings)
            self.running.append(module)
            mark(position.phase, id(module))
            try:
                result = original(module, *args, **kwargs)
            finally:
                self.running.pop()
                mark(position.phase, id(self.running[-1]) if self.running else None)
            if not self.running and position.phase == "evaluate" and isinstance(result, dict):
                self._note_outputs(result)
            return result

        torch.nn.Module.__call__ = call

    def _follow_attention(self) -> None:
        @kernels.in_front_of("_softmax")
        def softmax(original: Kernel, keys: Any, scores: Tensor, *rest: Any) -> Tensor:
            if self.running and scores.dim() >= 3 and _FEWEST_KEYS <= scores.shape[-1] not in self._vocabularies:
                self._breakdown.note_scores(id(self.running[-1]), list(scores.shape))
            return original(keys, scores, *rest)

    def _follow_moves(self) -> None:
        is_moving = False

        @around(torch.nn.Module, "_apply")
        def move(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_moving
            if is_moving or self.running or getattr(next(model.parameters(), None), "is_cuda", True):
                return original(model, *args, **kwargs)
            before, is_moving = self._timeline.position.phase, True
            self._timeline.enter("load")
            self._breakdown.mark("load", id(model))
            with self._inventory.moving(model):
                try:
                    return original(model, *args, **kwargs)
                finally:
                    is_moving = False
                    self._timeline.enter("load" if getattr(next(model.parameters()), "is_cuda", False) else before)

    def install(self) -> None:
        self._follow_calls()
        self._follow_attention()
        self._follow_moves()
        torch.nn.modules.module.register_module_parameter_registration_hook(
            lambda module, *_: self._inventory.modules.add(module)
        )
