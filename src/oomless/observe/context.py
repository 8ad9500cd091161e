"""What a framework's adapter knows of the run, for the evidence."""

from typing import Any

settings: dict[str, Any] | None = None  # of the Trainer in use
checkpoint_settings: dict[str, Any] | None = None  # of the run that wrote the checkpoint being resumed
is_loading_pretrained = False
is_in_trainers_evaluation = False
