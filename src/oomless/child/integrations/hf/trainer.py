"""Name the phases of Trainer and its subclasses. Their loops are fast-forwarded like any other."""

import contextlib
import functools
import os
import sys
from typing import Any

import torch

from oomless.child.fastforward.traced import plain
from oomless.child.integrations.hf import evaluation
from oomless.child.integrations.hf.stops import Stops
from oomless.child.tracking.tracker import context, inventory, modules, phases, timeline
from oomless.protocol.channel import channel
from oomless.runtime.hooks.patching import around
from oomless.runtime.overrides import reported


def _follow_events(callbacks: Any) -> None:
    stops = Stops(callbacks.TrainerControl)

    @around(callbacks.CallbackHandler, "call_event")
    def call_event(original: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **more: Any) -> Any:
        if event in ("on_train_begin", "on_step_begin", "on_step_end"):
            timeline.at_update(plain(state.global_step), plain(state.max_steps))
        if event == "on_step_begin":
            timeline.at_epoch(int(plain(state.epoch or 0)) + 1)
            timeline.enter("forward")
        was_stopping = control.should_training_stop
        control = original(handler, event, args, state, control, **more)
        is_new_stop = control.should_training_stop and not was_stopping
        if event in ("on_evaluate", "on_log") and is_new_stop and not stops.is_by_a_limit:
            channel.caveat("A callback stopped training on a metric that a rehearsal does not compute. It went on.")
            control.should_training_stop = False
        return control


def _note_checkpoints_settings(checkpoint: str) -> None:
    # The script is about to unpickle this checkpoint's other files itself.
    with contextlib.suppress(Exception):
        saved = torch.load(os.path.join(checkpoint, "training_args.bin"), weights_only=False)
        context.note_checkpoint_settings(reported.reported(saved))


def _follow_training(module: Any) -> None:
    @around(module.Trainer, "train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        context.note_settings(reported.reported(trainer.args))
        if trainer.model_init is None:  # or else a new one is about to be built
            inventory.note_use(trainer.model)
        with modules.declaring("forward"):
            return original(trainer, *args, **kwargs)

    @around(module.Trainer, "__init__")
    def construct(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, module.TrainingArguments)]
        for arguments in given:
            context.note_settings(reported.reported(arguments))
        original(trainer, *args, **kwargs)

    @around(module.Trainer, "_load_optimizer_and_scheduler")
    def resume(original: Any, trainer: Any, checkpoint: str | None) -> None:
        if checkpoint is not None:
            _note_checkpoints_settings(checkpoint)
        original(trainer, checkpoint)


def _follow_evaluation(module: Any) -> None:
    @around(module.Trainer, "evaluation_loop")
    def evaluate(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with context.trainers_evaluation(), phases.during("evaluate"), evaluation.forgiving(trainer):
            return original(trainer, *args, **kwargs)


def install(module: Any) -> None:
    _follow_training(module)
    _follow_evaluation(module)
    _follow_events(sys.modules["transformers.trainer_callback"])
    evaluation.install(sys.modules["transformers.trainer_pt_utils"])
    for phase, names in {
        "evaluate": ("evaluate", "predict"),
        "save": ("_save_checkpoint", "save_model"),
        "resume": ("_load_from_checkpoint", "_load_best_model"),
    }.items():
        for name in names:
            around(module.Trainer, name)(functools.partial(phases.call_during, phase))
