"""Ordinary training scripts on the libraries that people use."""

import pytest
from rehearsals import MIB

LOOP = """
    import torch

    def train(model, make_batch, loss_of, optimizer=None, steps=2000):
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            loss_of(model, make_batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
        print("weights", sum(weight.nbytes for weight in model.parameters()))
"""
LANGUAGE = """
    import torch, transformers
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(word): word for word in range(8000)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    SIZES = dict(vocab_size=8000, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, pad_token_id=0)).save_pretrained("llama")
    tokenizer.save_pretrained("llama")
    SETTINGS = dict(output_dir="out", report_to="none", eval_strategy="epoch", num_train_epochs=2)

    def texts(rows):
        return [" ".join(["77"] * (10 + row % 190)) for row in range(rows)]
"""


def trains_for_long(outcome):
    assert outcome.fits().report["skipped"]["training steps"] > 100
    assert {"forward", "backward", "optimizer"} <= {phase["phase"] for phase in outcome.report["phases"]}
    return outcome


MODELS = {
    "resnet": """
        import torchvision
        train(torchvision.models.resnet50().cuda(), lambda: torch.ones(32, 3, 224, 224).cuda(), lambda m, x: m(x).sum())
    """,
    "vit": """
        import torchvision
        train(torchvision.models.vit_b_16().cuda(), lambda: torch.ones(8, 3, 224, 224).cuda(), lambda m, x: m(x).sum())
    """,
    "whisper": """
        from transformers import WhisperConfig, WhisperForConditionalGeneration
        model = WhisperForConditionalGeneration(WhisperConfig(apply_spec_augment=True)).cuda()
        sound, words = torch.ones(4, 80, 3000).cuda(), torch.ones(4, 40).long().cuda()
        train(model, sound.clone, lambda model, sound: model(sound, labels=words).loss)
        assert model.eval().generate(sound, max_new_tokens=200).shape[1] >= 200
    """,
    "unet": """
        from diffusers import DDPMScheduler, UNet2DConditionModel
        UNet2DConditionModel(32, block_out_channels=(64, 128, 128, 128), cross_attention_dim=64).save_config("sd/unet")
        model = UNet2DConditionModel.from_pretrained("sd", subfolder="unet").cuda().train()  # it has no weights
        noising, text = DDPMScheduler(), torch.ones(4, 77, 64).cuda()

        def loss_of(model, images):
            noise, times = torch.randn_like(images), torch.randint(1000, (4,), device="cuda")
            return (model(noising.add_noise(images, noise, times), times, text).sample - noise).square().mean()

        train(model, lambda: torch.ones(4, 4, 32, 32).cuda(), loss_of)

        from diffusers import DDPMPipeline, UNet2DModel
        pipeline = DDPMPipeline(UNet2DModel(32, block_out_channels=(32, 32, 32, 32)), noising).to("cuda")
        assert pipeline(2, output_type="np").images.shape == (2, 32, 32, 3)
    """,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.compat if name == "unet" else pytest.mark.slow) for name in MODELS]
)
def test_model_with_convolutions_trains(project, name):
    outcome = trains_for_long(project.rehearse(LOOP, MODELS[name], gpu="l4"))
    assert outcome.peak_bytes > 4 * int(outcome.log.split("weights ")[-1].split()[0])
    assert outcome.notes("cuDNN's workspaces")


def test_precisions_and_optimizers_need_what_their_arithmetic_says(project):
    project.rehearse(
        """
        import torch

        def peak(rows, dtype=None, **options):
            torch.cuda.reset_peak_memory_stats()
            model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16))).cuda()
            optimizer = torch.optim.AdamW(model.parameters(), **options)
            scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
            for _ in range(3):
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = model(torch.ones(rows, 2048, device="cuda")).float().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            assert len(optimizer.state) == 32  # no step was dropped for overflow
            return torch.cuda.max_memory_allocated() / (16 * 2048 * 2048 * 4)

        assert 4 < peak(1, fused=True) < peak(1, foreach=False) < 4.4
        assert 5 < peak(1, foreach=True) < 5.2
        assert peak(16384, torch.bfloat16) < 0.8 * peak(16384) > peak(16384, torch.float16, fused=True)
        """,
        gpu="l4",
    ).fits()


@pytest.mark.compat
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_trl_fine_tunes_adapters_on_a_quantised_model(project, bits):
    script = f"""
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        quantised = transformers.BitsAndBytesConfig(load_in_{bits}=True)
        model = transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=quantised)
        data = Dataset.from_dict({{"text": texts(2000)}})
        settings = SFTConfig(**SETTINGS, optim="paged_adamw_8bit")
        adapters = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        SFTTrainer(model, settings, train_dataset=data, eval_dataset=data, peft_config=adapters).train()
    """
    trains_for_long(project.rehearse(LANGUAGE, script, gpu="l4"))


@pytest.mark.compat
def test_trl_trains_on_preferences(project):
    script = """
        from trl import DPOConfig, DPOTrainer

        data = Dataset.from_dict({"prompt": ["5 6 "] * 2000, "chosen": texts(2000), "rejected": texts(2000)[::-1]})
        DPOTrainer("llama", args=DPOConfig(**SETTINGS), train_dataset=data, eval_dataset=data).train()
    """
    assert trains_for_long(project.rehearse(LANGUAGE, script, gpu="l4")).peak_bytes > 16 * 200 * 8000 * 4


@pytest.mark.compat
def test_ligers_kernels_save_the_logits(project):
    script = """
        data = Dataset.from_dict({"input_ids": [[7] * 2048] * 2000, "labels": [[7] * 2048] * 2000})
        model = transformers.AutoModelForCausalLM.from_pretrained("llama")
        settings = transformers.TrainingArguments("out", report_to="none", bf16=True)
        transformers.Trainer(model, settings, train_dataset=data).train()
    """
    original = trains_for_long(project.rehearse(LANGUAGE, script, gpu="l4"))
    lean = trains_for_long(project.check("--set", "use_liger_kernel=true", "train.py", gpu="l4"))
    assert original.peak_bytes - lean.peak_bytes > 8 * 2048 * 8000 * 4


@pytest.mark.slow
def test_evaluation_by_generating_reaches_the_length_limit(project):
    script = """
        config = transformers.T5Config(vocab_size=8000, num_layers=2, decoder_start_token_id=0)
        data = Dataset.from_dict({"input_ids": [[7] * 100] * 2000, "labels": [[7] * 20] * 2000})
        settings = transformers.Seq2SeqTrainingArguments(
            **SETTINGS, predict_with_generate=True, generation_max_length=300, generation_num_beams=4
        )

        def measure(prediction):
            assert prediction.predictions.shape == (2000, 300)
            return {"words": len(tokenizer.batch_decode(prediction.predictions[:4]))}

        model = transformers.T5ForConditionalGeneration(config)
        transformers.Seq2SeqTrainer(model, settings, None, data, data, compute_metrics=measure).train()
    """
    outcome = trains_for_long(project.rehearse(LANGUAGE, script, gpu="l4"))
    assert not outcome.notes("compute_metrics")
    assert "generate" in {phase["phase"] for phase in outcome.report["phases"]}


@pytest.mark.compat
def test_sentence_transformers_trains_and_encodes(project):
    script = """
        import sentence_transformers as st
        from sentence_transformers import losses

        transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained("bert")
        tokenizer.save_pretrained("bert")
        model = st.SentenceTransformer("bert")
        data = Dataset.from_dict({"anchor": texts(2000), "positive": texts(2000)})
        settings, loss = st.SentenceTransformerTrainingArguments(**SETTINGS), losses.MultipleNegativesRankingLoss(model)
        st.SentenceTransformerTrainer(model, settings, data, data, loss).train()
        assert model.encode(texts(100)).shape == (100, 512)
    """
    trains_for_long(project.rehearse(LANGUAGE, script, gpu="l4"))


ROWS = """
    import torch
    from torch.utils.data import DataLoader

    def loader(rows):
        return DataLoader(torch.ones(1, 1024).expand(rows, -1), batch_size=256)

    def network():
        return torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
"""


@pytest.mark.slow
def test_accelerate_loop_with_accumulation_and_evaluation(project):
    script = """
        from accelerate import Accelerator

        accelerator, model = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=4), network()
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, training, testing = accelerator.prepare(model, optimizer, loader(999_999), loader(99_999))
        for epoch in range(3):
            for batch in training:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).mean())
                    optimizer.step()
                    optimizer.zero_grad()
            with torch.no_grad():
                outputs = [accelerator.gather_for_metrics(model(batch)) for batch in testing]
            accelerator.save_state("state")
    """
    assert trains_for_long(project.rehearse(ROWS, script, gpu="t4")).peak_bytes > 99_999 * 1024 * 4


LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.frozen, self.head, self.kept = torch.nn.Linear(1024, 1024), network(), []
            self.frozen.requires_grad_(False)

        def training_step(self, batch, at):
            loss = self.head(self.frozen(batch)).mean()
            self.log("loss", loss, prog_bar=True)
            TRAINING
            return loss

        def validation_step(self, batch, at):
            self.log("val_loss", self.head(batch).mean())
            VALIDATION

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    stopping = lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=1)
    trainer = lightning.Trainer(max_epochs=30, precision="16-mixed", accumulate_grad_batches=2, callbacks=[stopping])
    trainer.fit(Model(), loader(1_000_000), loader(1_000_000))
    assert (trainer.current_epoch, trainer.global_step) == (30, 30 * 1954)
"""


@pytest.mark.compat
@pytest.mark.parametrize(
    ("training", "validation", "phase"),
    [
        ("pass", "pass", None),
        ("pass", "self.kept.append(self.head(batch))", "evaluate"),
        ("self.kept.append(loss.new_empty(10_000))", "pass", "training"),
        ("if self.current_epoch == 17: batch.repeat(4000, 1)", "pass", "training"),
        ("if self.global_step == 30_000: batch.repeat(4000, 1)", "pass", "training"),
    ],
)
def test_lightning_is_fast_forwarded_and_misses_nothing(project, training, validation, phase):
    outcome = project.rehearse(ROWS, LIGHTNING.replace("TRAINING", training).replace("VALIDATION", validation))
    if phase is None:
        assert trains_for_long(outcome).peak_bytes < 100 * MIB
    else:
        assert (outcome.failure["phase"] == "evaluate") == (phase == "evaluate")


@pytest.mark.compat
def test_lightning_ends_where_the_real_run_would_under_any_limit(project):
    script = """
        import itertools, lightning

        class Model(lightning.LightningModule):
            def __init__(self, is_manual=False):
                super().__init__()
                self.one, self.other, self.automatic_optimization = network(), network(), not is_manual
                self.validations, self.kept = [], []

            def training_step(self, batch, at):
                if self.automatic_optimization:
                    return self.one(batch).mean()
                for part, optimizer in zip((self.one, self.other), self.optimizers()):
                    self.manual_backward(part(batch).mean())
                    optimizer.step()

            def validation_step(self, batch, at):
                self.kept.append(self.one(batch)[:, 0].clone())

            def on_validation_epoch_end(self):
                self.validations.append((self.global_step, len(self.kept)))
                self.kept.clear()

            def configure_optimizers(self):
                parts = [self.one] if self.automatic_optimization else [self.one, self.other]
                return [torch.optim.SGD(part.parameters()) for part in parts]

        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.repeat(torch.ones(1024))

        def fit(model, data, **limits):
            quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, num_sanity_val_steps=0)
            trainer = lightning.Trainer(**quiet, **limits)
            trainer.fit(model, data, loader(256 * 500))
            print(trainer.global_step, model.validations)
            return trainer.global_step, model.validations[0], model.validations[-1]

        data = loader(256 * 1000)
        assert fit(Model(), data, max_steps=70_500, limit_val_batches=300) == (70_500, (1000, 300), (70_000, 300))
        assert fit(Model(), data, max_epochs=2, val_check_interval=0.25) == (2000, (250, 500), (2000, 500))
        assert fit(Model(True), data, max_epochs=2, limit_train_batches=600) == (2400, (1200, 500), (2400, 500))
        stream = DataLoader(Endless(), batch_size=4)
        assert fit(Model(), stream, max_steps=90_000, val_check_interval=4000)[:2] == (90_000, (4000, 500))
    """
    trains_for_long(project.rehearse(ROWS, script, gpu="t4"))


@pytest.mark.compat
def test_metrics_of_torchmetrics_cast_no_doubt(project):
    script = """
        import torchmetrics as tm

        kinds = tm.F1Score, tm.AUROC, tm.ConfusionMatrix, tm.CohenKappa
        metrics = [kind(task="multiclass", num_classes=10).cuda() for kind in kinds]

        def loss_of(model, labels):
            scores = model(labels)
            for metric in metrics:
                metric(scores, labels)
            return scores.sum()

        train(torch.nn.Embedding(10, 10).cuda(), lambda: torch.randint(10, (64,)).cuda(), loss_of)
        print([metric.compute().shape for metric in metrics])
    """
    trains_for_long(project.rehearse(LOOP, script))
