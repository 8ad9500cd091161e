"""Trainer and its subclasses, on small models."""

import json
from pathlib import Path

import pytest
from rehearsals import MIB

SETUP = """
    import numpy as np
    import torch
    from datasets import Dataset
    from transformers import *

    def bert(**more):
        sizes = dict(vocab_size=200, hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512)
        return BertForSequenceClassification(BertConfig(**{"max_position_embeddings": 8192, **sizes, **more}))

    def rows(lengths):
        return Dataset.from_dict({"input_ids": [[5] * length for length in lengths], "labels": [1] * len(lengths)})

    def collate(features):
        pad = lambda rows: torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        tokens = pad([feature["input_ids"] for feature in features])
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": torch.ones(len(tokens)).long()}

    def settings(**more):
        return TrainingArguments(output_dir="out", report_to="none", **more)

    def count(prediction):
        return {"rows": len(prediction.label_ids)}
""".replace(
    "from transformers import *",
    "from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments",
)


def test_example_fails_in_evaluation_and_its_fix_is_proved(project):
    outcome = project.check(Path(__file__).parents[2] / "examples/evaluation_runs_out.py", gpu="t4", verify=True)
    assert (outcome.failure["phase"], outcome.failure["steps_trained"]) == ("evaluate", 500)
    assert outcome.finding["cause"] == "eval-accumulation"
    assert "output_hidden_states=True" in outcome.source_at(outcome.finding["site"])
    assert outcome.finding["fixes"][0]["verified"]
    assert outcome.finding["fixes"][0]["settings"] == {"ignore_keys_for_eval": "hidden_states"}
    assert max(outcome.report["owners"], key=outcome.report["owners"].get) == "kept_outputs"
    assert not list(project.folder.iterdir())


@pytest.mark.slow
def test_whole_run_has_the_phases_and_peaks_of_the_full_one(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        class Ears(TrainerCallback):
            steps = epochs = 0
            def on_step_end(self, args, state, control, **more): Ears.steps += 1
            def on_epoch_end(self, args, state, control, **more): Ears.epochs += 1

        arguments = settings(
            num_train_epochs=4, gradient_accumulation_steps=6, fp16=True, eval_strategy="epoch", save_strategy="epoch",
            load_best_model_at_end=True, save_total_limit=1, metric_for_best_model="rows",
        )
        trainer = Trainer(
            bert(), arguments, collate, rows([64] * 950), rows([64] * 403), compute_metrics=count, callbacks=[Ears()]
        )
        trainer.train()
        assert (Ears.steps, Ears.epochs, trainer.state.global_step, trainer.state.epoch) == (80, 4, 80, 4)
        assert trainer.evaluate()["eval_rows"] == len(trainer.predict(rows([64] * 403)).predictions) == 403
        BertForSequenceClassification.from_pretrained("out/checkpoint-20")
        """,
    )
    assert fast.fits().report["steps_run"] < 25
    assert [p["phase"] for p in fast.report["phases"]] == [p["phase"] for p in full.report["phases"]]
    for ours, theirs in zip(fast.report["phases"], full.report["phases"], strict=True):
        assert ours["allocated_bytes"] == pytest.approx(theirs["allocated_bytes"], rel=0.005)
    owners = fast.report["owners"]
    assert sum(owners.values()) == fast.report["peak"]["reserved_bytes"]
    assert owners["optimizer_state"] == pytest.approx(2 * owners["weights"], rel=0.1)
    assert owners["gradients"] == pytest.approx(owners["weights"], rel=0.1)


@pytest.mark.slow
def test_slowly_growing_evaluation_fails_at_the_batch_of_the_full_run(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        model = bert(output_hidden_states=True, num_hidden_layers=12, hidden_size=32)
        Trainer(model, settings(), collate, eval_dataset=rows([16] * 8000), compute_metrics=count).evaluate()
        """,
        gpu="450MiB",
    )
    assert fast.finding["cause"] == "eval-accumulation"
    assert fast.failure["step"] == full.failure["step"]


def test_outputs_moved_to_the_host_are_counted_there_but_take_no_ram(project):
    outcome = project.rehearse(
        SETUP,
        """
        import resource
        model = bert(output_hidden_states=True, hidden_size=2048)
        Trainer(model, settings(), collate, eval_dataset=rows([256] * 4000), compute_metrics=count).evaluate()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 3 << 20
        """,
        options=["--set", "eval_accumulation_steps=10", "--ram", "16GiB"],
        gpu="t4",
    )
    assert outcome.status == 1
    assert outcome.report["findings"][0]["cause"] == "host-memory"
    assert outcome.report["peak"]["host_bytes"] > 3 * 4000 * 256 * 2048 * 4


def test_long_row_fails_at_the_step_of_the_full_run(project):
    fast, full = project.rehearse_both_ways(
        SETUP,
        """
        lengths = [20 + at % 40 for at in range(2000)]
        lengths[1900] = 8000
        Trainer(bert(), settings(num_train_epochs=1, gradient_accumulation_steps=5), collate, rows(lengths)).train()
        """,
    )
    assert fast.finding["cause"] == "long-batch"
    assert fast.failure["step"] == full.failure["step"]


def test_callback_that_unfreezes_at_a_skipped_step_is_heard(project):
    outcome = project.rehearse(
        SETUP,
        """
        class Thaw(TrainerCallback):
            def on_step_end(self, args, state, control, model, **more):
                if state.global_step == 7777:
                    model.requires_grad_(True)

        model = bert(num_hidden_layers=12)
        model.bert.requires_grad_(False)
        Trainer(model, settings(num_train_epochs=100), collate, rows([1024] * 800), callbacks=[Thaw()]).train()
        """,
    )
    assert (outcome.failure["step"], outcome.failure["epoch"]) == (7778, 78)


def test_subclass_that_changes_at_a_step_is_seen(project):
    outcome = project.rehearse(
        SETUP,
        """
        class Curriculum(Trainer):
            def compute_loss(self, model, inputs, **more):
                if self.state.global_step == 4321:
                    inputs = {name: value.repeat_interleave(500, dim=0) for name, value in inputs.items()}
                return model(**inputs).loss

        Curriculum(bert(), settings(max_steps=9000), collate, rows([64] * 800)).train()
        """,
    )
    assert outcome.failure["step"] == 4322


def test_leak_in_a_subclass_is_carried_to_the_true_step_count(project):
    script = """
        class Leaky(Trainer):
            kept = []
            def compute_loss(self, model, inputs, **more):
                outputs = model(**inputs, output_hidden_states=True)
                self.kept.append(outputs.hidden_states[-1].detach())
                return outputs.loss

        Leaky(bert(), settings(max_steps={}), collate, rows([16] * 800)).train()
    """
    outcome = project.rehearse(SETUP, script.format(20_000))
    assert outcome.finding["cause"] == "graph-retained"
    assert "self.kept.append" in outcome.source_at(outcome.finding["site"])
    each_bytes = 8 * 16 * 256 * 4
    assert 0.7 * 900 * MIB < outcome.failure["step"] * each_bytes < 900 * MIB
    assert project.rehearse(SETUP, script.format(3000)).fits().peak_bytes > 3000 * each_bytes


def test_leak_at_each_log_is_followed(project):
    outcome = project.rehearse(
        SETUP,
        """
        class Snapshots(TrainerCallback):
            kept = []
            def on_log(self, args, state, control, **more):
                self.kept.append(torch.empty(100 << 20, dtype=torch.uint8, device="cuda"))

        Trainer(bert(), settings(max_steps=9000), collate, rows([16] * 800), callbacks=[Snapshots()]).train()
        """,
    )
    assert (outcome.finding["cause"], outcome.failure["steps_trained"]) == ("graph-retained", 4500)


def test_resume_names_the_setting_that_differs_from_the_checkpoints(project):
    outcome = project.rehearse(
        SETUP,
        """
        data = rows([1024] * 80)
        Trainer(bert(num_hidden_layers=12), settings(max_steps=2, gradient_checkpointing=True), collate, data).train()
        Trainer(bert(num_hidden_layers=12), settings(max_steps=9), collate, data).train(resume_from_checkpoint=True)
        """,
    )
    assert outcome.failure["step"] == 3
    assert outcome.finding["cause"] == "activations"
    assert "gradient_checkpointing=True" in outcome.finding["evidence"]
    assert "resume" in [phase["phase"] for phase in outcome.report["phases"]]


def test_neither_early_stopping_nor_a_choking_metric_ends_the_run(project):
    outcome = project.rehearse(
        SETUP,
        """
        from transformers import EarlyStoppingCallback

        def ratio(prediction):
            return {"ratio": 1 / int((prediction.predictions > 100).sum())}

        stream = rows([32] * 500).to_iterable_dataset()
        arguments = settings(max_steps=5000, eval_strategy="steps", metric_for_best_model="ratio")
        stopper = EarlyStoppingCallback(early_stopping_patience=0)
        trainer = Trainer(bert(), arguments, collate, stream, rows([32] * 80), compute_metrics=ratio)
        trainer.add_callback(stopper)
        assert trainer.train().global_step == 5000
        assert "eval_ratio" in trainer.evaluate()
        """,
    )
    assert outcome.fits().notes("compute_metrics failed")
    assert outcome.notes("A callback stopped training")


def test_eager_attention_is_blamed_and_set_overrides_the_script(project):
    project.write(
        "train.py",
        SETUP,
        """
        arguments = settings(max_steps=50)
        arguments.per_device_train_batch_size = 8
        Trainer(bert(attn_implementation="eager"), arguments, collate, rows([1500] * 80)).train()
        """,
    )
    outcome = project.check("train.py")
    assert outcome.finding["cause"] == "attention-scores"
    assert "sdpa" in outcome.finding["fixes"][0]["change"]
    project.check("--set", "per_device_train_batch_size=1", "train.py").fits()
    refused = project.check("--set", "per_device_trian_batch_size=1", "train.py")
    assert refused.status == 2
    assert "Did you mean per_device_train_batch_size?" in refused.stderr


def test_longformer_keeps_its_global_attention_behind_a_mask_too_large_to_hold(project):
    project.rehearse(
        """
        import torch
        from transformers import LongformerConfig, LongformerForSequenceClassification

        config = LongformerConfig(num_hidden_layers=1, attention_window=64, max_position_embeddings=2050)
        model = LongformerForSequenceClassification(config).cuda()
        outputs = model(torch.full((4, 2048), 7, device="cuda"), output_attentions=True)
        assert outputs.attentions[0].shape[-1] == 64 + 1 + 1
        outputs.logits.sum().backward()
        """,
        gpu="t4",
    ).fits()


def test_generation_runs_to_its_length_limit(project):
    outcome = project.rehearse(
        """
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = dict(vocab_size=500, hidden_size=512, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
        model = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=[0, 1], pad_token_id=0)).cuda()
        prompt = torch.full((2, 4), 7, device="cuda")
        assert model.generate(prompt, max_new_tokens=20).shape == (2, 24)
        assert model.generate(prompt, max_new_tokens=20, num_beams=3).shape == (2, 24)
        model.generate(prompt.repeat(600, 1), max_new_tokens=200)
        """,
    )
    assert outcome.failure["phase"] == "generate"
    assert outcome.finding["cause"] == "kv-cache"


def test_model_is_rehearsed_from_its_configuration_alone(project):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    project.write("model/config.json", json.dumps({"model_type": "llama", "vocab_size": 100_000, **sizes}))
    outcome = project.check("--model", "model", "--batch-size", "16", "--length", "1024", gpu="t4", verify=True)
    assert outcome.finding["cause"] == "vocab-logits"
    assert outcome.finding["fixes"][0]["verified"]
    assert outcome.notes("causal language modelling")


@pytest.mark.parametrize(("test", "steps"), [("state.global_step >= 600", 600), ("logs.popitem()[1] >= 0", 2000)])
def test_stop_at_a_log_holds_unless_it_reads_the_log(project, test, steps):
    script = f"""
        class Stop(TrainerCallback):
            def on_log(self, args, state, control, logs, **more):
                if {test}:
                    control.should_training_stop = True

        trainer = Trainer(bert(), settings(max_steps=2000, logging_steps=100), collate, rows([8] * 800))
        trainer.add_callback(Stop())
        assert trainer.train().global_step == {steps}
    """
    project.rehearse(SETUP, script).fits()


def test_what_compute_metrics_keeps_of_each_batch_is_joined_whole(project):
    script = """
        class Metrics:
            def __init__(self):
                self.kept = []

            def __call__(self, prediction, compute_result):
                self.kept.append(torch.empty(1 << 18, device="cuda"))
                return {"size": len(torch.cat(self.kept))} if compute_result else None

        trainer = Trainer(bert(), settings(batch_eval_metrics=True), collate, compute_metrics=Metrics())
        trainer.evaluate(rows([8] * 4800))
    """
    assert project.rehearse(SETUP, script).failure["requested_bytes"] == 600 * MIB
