"""Which cause a log alone is given, and how sure the answer is."""

import pytest
from explain.scored import CASES, behind
from logs import CONCAT, EVALUATION, GIB, LOGS, ORDINARY, PLAIN, STEP, answer, bar, frames, message, ranked

from oomless.host.diagnosis.causes import CAUSES
from oomless.records.report import Cause

DECISIVE = {
    "joined predictions",
    "duplicate",
    "exabyte",
    "fraction",
    "host allocator",
    "numpy",
    "slurm",
    "ray's node",
    "bad index",
}


@pytest.mark.parametrize("name", LOGS)
def test_cause_comes_first_in_its_phase_with_a_fix(name):
    cause, phase, log = LOGS[name]
    report = answer(log)
    assert (report.findings[0].cause, report.failure.phase) == (cause, phase)
    assert all(finding.fixes and finding.evidence for finding in report.findings)
    assert report.verdict == ("error" if cause == "not-memory" else "out_of_memory")


def test_only_what_nothing_else_prints_is_certain():
    certain = {name for name, (*_, log) in LOGS.items() if answer(log).findings[0].confidence == "certain"}
    assert certain == DECISIVE


def test_joining_is_not_certain_while_another_process_holds_much_of_the_card():
    first, second = answer(frames(*EVALUATION, CONCAT) + message(4, outside=12)).findings[:2]
    assert {first.cause, second.cause} == {"eval-accumulation", "other-process"}
    assert first.confidence == "possible"


def test_message_alone_gives_candidates_and_what_tells_them_apart():
    findings = answer(message()).findings
    assert len(findings) >= 3
    assert {finding.confidence for finding in findings} == {"possible"}
    assert len({finding.to_confirm for finding in findings}) == len(findings)
    assert set(CAUSES) == set(Cause)


def test_own_validation_loop_leaves_no_grad_open_until_the_script_is_seen():
    report = answer(frames("train.py validate out = model(x)") + message())
    assert {finding.cause for finding in report.findings[:2]} == {"eval-batch", "missing-no-grad"}
    assert report.findings[0].confidence == "possible"


@pytest.mark.parametrize(
    ("figures", "applies"),
    [({"request": 2, "slack": 8}, True), ({"request": 9, "slack": 8}, False), ({"slack": 0.4}, False)],
)
def test_hint_about_fragmentation_applies_only_where_the_gaps_are_large_and_would_do(figures, applies):
    assert answer(message(**figures)).hint_applies is applies


def test_scoring_all_outputs_at_once_is_told_from_a_large_batch():
    calls = "train.py validate report = compute_metrics(outputs)", "train.py compute_metrics ranks = outputs.argsort()"
    assert answer(frames(*calls) + message(4)).findings[0].cause == "eval-accumulation"
    assert answer(frames(*calls) + message(0.02)).findings[0].cause != "eval-accumulation"


@pytest.mark.parametrize(("held", "cause"), [((4, 4, 5, 9), "all-ranks-on-one-gpu"), ((1, 5, 7, 9), "other-process")])
def test_neighbouring_processes_are_taken_for_ranks_only_if_they_are_alike(held, cause):
    processes = "".join(f"Process {700 + at} has {gib}.00 GiB memory in use. " for at, gib in enumerate(held))
    assert answer(message(outside=14, processes=processes)).findings[0].cause == cause


def test_allocator_setting_that_is_on_already_is_told_from_the_hint():
    assert "seems to be on" not in answer(message(2, slack=8)).findings[0].evidence
    said = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n"
    assert "seems to be on" in answer(said + message(2, slack=8)).findings[0].evidence


def test_step_and_batch_are_read_from_the_bars():
    failure = answer(LOGS["far into evaluation"][2]).failure
    assert (failure.step, failure.total_steps, failure.steps_trained) == (94, 119, 500)
    failure = answer(bar(2, total=4, name="Loading checkpoint shards: ") + frames(*PLAIN) + message()).failure
    assert (failure.step, failure.steps_trained) == (None, None)


def test_last_error_counts_when_the_run_got_over_an_earlier_one():
    assert answer(message(request=7) + bar(1, 2, 3, 4) + ORDINARY).failure.requested_bytes == 256 << 20
    report = answer(message() + bar(1, 2, 3, 4) + frames(*PLAIN) + "KeyError: 'labels'\n")
    assert (report.findings[0].cause, report.caveats[0]) == ("not-memory", "The run caught this error and went on.")


def test_failing_rank_outweighs_the_survivors_and_the_launcher():
    timeout = frames(*PLAIN) + "torch.distributed.DistBackendError: NCCL error\n"
    report = answer(ranked(1, LOGS["adam"][2].replace("GPU 0", "GPU 1")) + ranked(0, timeout) + "Signal 9 (SIGKILL)\n")
    assert (report.findings[0].cause, report.failure.process, report.failure.card) == ("optimizer-state", "rank 1", 1)


def test_source_that_mentions_the_error_is_not_the_error():
    handler = frames('train.py <module> if "CUDA out of memory" in str(error):') + "NameError: name 'error'\n"
    assert answer(handler).findings[0].cause == "not-memory"


def test_resume_is_not_blamed_once_the_run_has_gone_on():
    log = "Resuming from last.pt\nEpoch 5 loss 0.4\nEpoch 6 loss 0.3\n" + frames(*PLAIN) + message()
    assert "resume-duplicate" not in [finding.cause for finding in answer(log).findings]


def test_batch_that_trainer_logged_is_split():
    said = "  Instantaneous batch size per device = 8\n  Gradient Accumulation steps = 2\n"
    fix = answer(said + ORDINARY).findings[0].fixes[1]
    assert fix.settings == {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}


def test_longformer_is_offered_the_lean_attention_first():
    own = "transformers/models/longformer/modeling_longformer.py _sliding_chunks_query_key_matmul x = torch.einsum("
    report = answer(frames(*STEP, own) + message(0.7))
    assert report.findings[0].fixes[0].settings == {"lean_longformer": True}
    assert report.commands[1].endswith("--set lean_longformer=true train.py")


def test_crowded_card_is_sent_to_doctor_and_a_known_card_is_named():
    assert answer(LOGS["held by another"][2]).commands[0] == "oomless doctor"
    on_t4 = ORDINARY.replace("24.00 GiB", "14.56 GiB").replace("23.00 GiB", "13.56 GiB")
    assert answer(on_t4).commands[0] == "oomless check --gpu t4 train.py"


def test_server_is_given_its_own_figures_and_settings():
    taken = answer(CASES["other-process"]["a server finds the card taken"])
    assert [(part.name, round(part.size_bytes / GIB, 1)) for part in taken.memory] == [
        ("other processes", 14.5),
        ("free", 9.5),
        ("asked for", 21.6),
    ]
    assert taken.findings[0].fixes[1].change.startswith("gpu_memory_utilization=0.39")
    cache = answer(CASES["kv-cache"]["vLLM's longest sequence"])
    assert (cache.failure.requested_bytes, cache.failure.free_bytes) == (8 * GIB, 2 * GIB)
    assert cache.findings[0].fixes[0].change.startswith("max_model_len=16384")
    assert not any("check" in command for command in cache.commands)


@pytest.mark.parametrize(
    "prefix", ["2026-01-05 09:00:00,001 - ERROR - ", "ERROR:root:", "[ERROR] ", "09:00:00 | ERROR    | app:main:31 - "]
)
def test_notebooks_line_is_found_behind_a_logging_prefix(prefix):
    failure = answer(behind(prefix, "Cell In[4], line 2\n      1 x = 1\n----> 2 out = model(x)\n" + message())).failure
    assert (failure.file, failure.line) == ("In[4]", 2)


@pytest.mark.parametrize(
    ("command", "script", "change"),
    [
        ("python run.py --per_device_train_batch_size 16\n", None, "--per_device_train_batch_size 4 --gradient_acc"),
        ("", "HfArgumentParser(TrainingArguments)", "Lower --per_device_train_batch_size, and raise --gradient_acc"),
        ("", "parser.add_argument('--bs', default=64)", "--bs 16, and add up the gradients of 4 batches"),
        ("python train.py --bs=8\n", "parser.add_argument('--bs', default=64)", "--bs=2, and add up"),
    ],
)
def test_script_that_takes_flags_is_given_flags(command, script, change, tmp_path):
    log = command + (frames(*PLAIN) + message() if "--bs" in (script or "") else ORDINARY)
    assert any(fix.change.startswith(change) for fix in answer(log, script, tmp_path).findings[0].fixes)


@pytest.mark.parametrize(
    ("error", "first"),
    [  # as an H100 worded them when PyTorch's cache held all of it
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`.", "other-process"),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", "not-memory"),
    ],
)
def test_solver_that_fails_may_have_had_no_room(error, first):
    report = answer(frames(*PLAIN) + f"RuntimeError: {error}\n")
    assert (report.findings[0].cause, report.findings[0].confidence) == (first, "possible")
    assert "on a full card" in report.meaning
