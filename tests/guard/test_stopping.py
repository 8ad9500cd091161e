"""What is left when the guard cannot help, and what it leaves alone."""

import gc
import logging.handlers
import os
import pickle
import traceback
import weakref

import pytest
import torch
import transformers
from accelerate.state import GradientState
from guarded import WIDTH, Card, bert, distance, rows, trainer_of

import oomless
from oomless.common.errors import OomlessError, is_out_of_memory
from oomless.runtime.guard import snapshots, spill

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 4}


def refuse(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_the_last_good_state_is_saved_and_resumes_to_the_same_model(tmp_path, capsys):
    options = {**ADAM, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    plain = trainer_of(tmp_path / "plain", bert(dropout=0.1), rows(), is_guarded=False, **options)
    plain.train()
    stopped = trainer_of(tmp_path / "run", bert(dropout=0.1), rows(), **options)
    Card(stopped.model, 0, calls=range(6, 999))
    with pytest.raises(torch.OutOfMemoryError):
        stopped.train()
    said = capsys.readouterr().err
    assert "One row of step 3 does not fit, even with activation checkpointing. The state after step 2 is saved" in said
    resumed = trainer_of(tmp_path / "run", bert(dropout=0.1), rows(), **options)
    resumed.train(resume_from_checkpoint=True)
    assert distance(plain.model, resumed.model) == 0


def test_a_half_finished_update_is_never_saved(tmp_path, capsys):
    class Failing(torch.optim.SGD):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            super().step()
            if self.steps == 3:
                refuse()

    model = bert()
    trainer = trainer_of(tmp_path, model, rows(), extras={"optimizers": (Failing(model.parameters(), 0.1), None)})
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert "in the middle of step 3. Some weights may have been updated" in capsys.readouterr().err
    assert not list(tmp_path.glob("checkpoint-*"))


def test_adam_is_not_begun_without_room_for_its_state(tmp_path, capsys, monkeypatch):
    trainer = trainer_of(tmp_path, bert(), rows(), **ADAM)
    monkeypatch.setattr(torch, "empty_like", refuse)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert "no room for step 1, which was not begun" in capsys.readouterr().err
    assert distance(trainer.model, bert()) == 0


@pytest.mark.parametrize("is_direct", [False, True])
def test_a_step_that_goes_on_after_backward_is_neither_repeated_nor_saved(tmp_path, capsys, is_direct):
    class Adversarial(transformers.Trainer):
        def training_step(self, model, *args):
            model(**args[0]).loss.backward() if is_direct else super().training_step(model, *args)
            model.classifier.weight.data += 1
            loss = super().training_step(model, *args)
            model.classifier.weight.data -= 1
            return loss

    trainer = trainer_of(tmp_path, bert(), rows(), Adversarial)
    Card(trainer.model, 0, calls=[4])
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert "Step 2 cannot be tried again" in capsys.readouterr().err
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), KeyboardInterrupt(), MemoryError()])
def test_other_exceptions_pass_through_untouched(tmp_path, capsys, error):
    def fail(*unused):
        raise error

    trainer = trainer_of(tmp_path, bert(), rows())
    trainer.model.register_forward_hook(fail)
    with pytest.raises(type(error)) as caught:
        trainer.train()
    assert caught.value is error
    assert "oomless" not in capsys.readouterr().err


# As the libraries of torch 2.9 to 2.14 and cuDNN 9 word them.
NO_ENGINE = "GET was unable to find an engine to execute this computation"
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
NVML = 'NVML_SUCCESS == {} INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{}.cpp":1123, please report a bug to PyTorch. '


def failing(trainer, message, most_rows, from_step=0):
    def check(module, args, output):
        if len(output) > most_rows and trainer.state.global_step >= from_step:
            raise RuntimeError(message)

    trainer.model.bert.pooler.register_forward_hook(check)
    return trainer


@pytest.mark.parametrize(
    "message",
    [
        NO_ENGINE,
        NO_ENGINE.replace("GET", "FIND"),
        CUBLAS,
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        # As an H100 worded a library's first use, when PyTorch's cache held all of the card.
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`.",
        NVML.format("r", "CUDACachingAllocator"),
        NVML.format("DriverAPI::get()->nvmlInit_v2_()", "CUDACachingAllocator"),
    ],
)
def test_each_way_to_report_a_full_card_is_answered(tmp_path, capsys, message):
    assert failing(trainer_of(tmp_path, bert(), rows(), max_steps=1), message, 4).train().global_step == 1
    assert "now runs 4 at a time" in capsys.readouterr().err


@pytest.mark.parametrize(
    "message",
    [
        NO_ENGINE,
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        NVML.format("DriverAPI::get()->nvmlInit_v2_()", "PeerToPeerAccess"),
    ],
)
def test_these_do_not_show_that_the_card_is_full(message):
    assert not is_out_of_memory(RuntimeError(message))


def test_a_convolution_that_finds_no_engine_at_any_size_is_raised_again(tmp_path, capsys):
    with pytest.raises(RuntimeError, match=NO_ENGINE):
        failing(trainer_of(tmp_path, bert(), rows()), NO_ENGINE, 0, from_step=1).train()
    assert "other causes than a full card, too. The state after step 1 is saved" in capsys.readouterr().err


def test_an_error_after_a_device_side_assert_keeps_its_first_traceback(tmp_path, capsys, monkeypatch):
    def assert_was_triggered():
        raise RuntimeError("CUDA error: device-side assert triggered")

    def poison(*unused):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", assert_was_triggered)
        monkeypatch.setattr(torch.cuda, "empty_cache", assert_was_triggered)
        raise RuntimeError(CUBLAS)

    trainer = trainer_of(tmp_path, bert(), rows())
    trainer.model.bert.pooler.register_forward_hook(poison)
    with pytest.raises(RuntimeError, match="CUBLAS") as caught:
        trainer.train()
    assert caught.traceback[-1].name == "poison"
    assert "unused" in caught.traceback[-1].locals
    assert "oomless" not in capsys.readouterr().err


def test_the_generators_of_all_cards_are_put_back(monkeypatch):
    cards = torch.Generator(), torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", cards)
    before = snapshots.Randomness(torch.device("cuda:0"))
    first = [torch.rand(1, generator=card) for card in cards]
    before.restore()
    assert [torch.rand(1, generator=card) for card in cards] == first


@pytest.mark.parametrize(
    ("release", "spills"),
    [("5.15.167.4-microsoft-standard-WSL2", True), ("4.4.0-19041-Microsoft", True), ("6.8.0-45-generic", False)],
)
def test_wsl_is_known_by_its_kernel(monkeypatch, release, spills):
    monkeypatch.setattr(spill.platform, "release", lambda: release)
    assert spill.driver_spills() == spills


def test_what_a_failed_attempt_held_is_gone_before_the_next(tmp_path):
    trainer, held = trainer_of(tmp_path, bert(), rows(), max_steps=1), []

    def watch(module, args, output):
        assert not any(reference() is not None for reference in held)
        if len(output) > 2:
            held.append(weakref.ref(output))
            refuse()

    trainer.model.bert.pooler.register_forward_hook(watch)
    trainer.train()
    assert held


def test_an_error_outside_a_step_that_is_kept_holds_no_tensor(tmp_path):
    held = []

    class Hoarding(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            scores = torch.ones(3)
            held.append(weakref.ref(scores))
            refuse()

    trainer = trainer_of(tmp_path, bert(), rows(), extras={"callbacks": [Hoarding()]})
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    assert [reference() for reference in held] == [None]
    assert "on_step_end" in [entry.name for entry in caught.traceback]


def test_the_error_keeps_its_lines_for_python_and_for_a_notebook(tmp_path):
    trainer = trainer_of(tmp_path, bert(), rows())
    Card(trainer.model, 0)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        trainer.train()
    assert min(entry._rawentry.tb_lasti for entry in caught.traceback) >= 0  # or else IPython would hang below
    notebook = pytest.importorskip("IPython.core.ultratb").VerboseTB(theme_name="nocolor")
    for text in (
        "".join(traceback.format_exception(caught.value)),
        notebook.text(caught.type, caught.value, caught.tb),
    ):
        assert "raise torch.OutOfMemoryError(" in text


def test_a_run_whose_steps_cannot_be_undone_is_left_alone(tmp_path, capsys):
    trainer = trainer_of(tmp_path, bert(), rows())
    trainer.args.ddp_static_graph = True
    card = Card(trainer.model, 4 * WIDTH)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert card.refusals == 1
    assert "This run is left alone" in capsys.readouterr().err


def test_resuming_names_the_settings_that_differ_and_runs_no_pickle(tmp_path, capsys):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    first = trainer_of(tmp_path, bert(), rows(), gradient_checkpointing=True, save_strategy="steps", save_steps=2)
    first.args.extra = Planted()
    first.train()
    checkpoint = tmp_path / "checkpoint-2"
    trainer_of(tmp_path, bert(), rows()).train(resume_from_checkpoint=str(checkpoint))
    assert "_checkpointing=False (it was True).\n" in capsys.readouterr().err
    assert not (tmp_path / "planted").exists()
    whole = (checkpoint / "training_args.bin").read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], b"\xff" * 99):
        (checkpoint / "training_args.bin").write_bytes(damaged)
        trainer_of(tmp_path, bert(), rows()).train(resume_from_checkpoint=str(checkpoint))
        assert "cannot be read" in capsys.readouterr().err


def test_each_trial_starts_with_no_earlier_model_and_one_that_cannot_fit_fails_once(tmp_path, monkeypatch):
    optuna, built = pytest.importorskip("optuna"), []
    log = logging.handlers.BufferingHandler(capacity=100)  # its records keep the failed trial's error
    monkeypatch.setattr(logging.getLogger("optuna"), "handlers", [log])

    def model_init(trial):
        if trial is not None:
            assert not any(reference() is not None for reference in built)
        model = bert()
        model.cycle = [model]  # as mixed precision makes one
        built.extend(map(weakref.ref, [model, *model.parameters()]))
        Card(model, 0 if trial is not None and trial.number == 1 else 10**9)
        return model

    class PruneTheThird(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 2

    storage = optuna.storages.InMemoryStorage()
    trainer = trainer_of(tmp_path, None, rows(7), extras={"model_init": model_init}, max_steps=1, eval_strategy="steps")
    trainer.hyperparameter_search(
        lambda trial: {}, n_trials=4, backend="optuna", pruner=PruneTheThird(), storage=storage, study_name="s"
    )
    states = [trial.state.name for trial in optuna.load_study(study_name="s", storage=storage).trials]
    assert states == ["COMPLETE", "FAIL", "PRUNED", "COMPLETE"]
    assert [record.exc_info[0] for record in log.buffer if record.exc_info] == [torch.OutOfMemoryError]


def test_only_that_trainer_changes_and_it_can_be_pickled_and_deleted(tmp_path):
    GradientState._reset_state()  # it still refers to the loaders of runs that other tests broke off
    trainer = trainer_of(tmp_path, bert(), rows(), max_steps=1)
    assert oomless.guard(trainer) is trainer
    assert type(trainer).__mro__[2] is transformers.Trainer
    assert type(pickle.loads(pickle.dumps(trainer))) is type(trainer)
    trainer.train()
    reference = weakref.ref(trainer)
    gc.disable()
    try:
        del trainer
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("given", [None, transformers.Trainer, torch.nn.Linear(1, 1)])
def test_what_is_no_trainer_is_named(given):
    with pytest.raises(OomlessError, match="takes a Trainer"):
        oomless.guard(given)
