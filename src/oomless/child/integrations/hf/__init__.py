"""The adapter for Hugging Face transformers. It steers Trainer's own loop, and never copies it."""

from typing import Any

from oomless.child.integrations.hf import fingerprints, loading
from oomless.runtime.hooks.imports import when_imported
from oomless.runtime.overrides import arguments
from oomless.runtime.overrides import models as model_settings


def _trainer(module: Any) -> None:
    from oomless.child.integrations.hf import trainer

    trainer.install(module)


def _models(module: Any) -> None:
    from oomless.child.integrations.hf import models

    models.install(module)


def install() -> None:
    model_settings.install()
    when_imported("transformers.trainer", _trainer)
    arguments.install()
    when_imported("transformers.modeling_utils", _models)
    when_imported("transformers.core_model_loading", loading.install)
    when_imported("datasets.utils._dill", fingerprints.install)
