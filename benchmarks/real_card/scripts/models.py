"""Train one model of a family for a few steps, with random weights and data: `models.py NAME [STEPS]`."""

import json
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn import functional

FAMILIES = {}
HALF, BRAIN = torch.float16, torch.bfloat16


def family(make):
    FAMILIES[make.__name__] = make
    return make


def train(model, loss_of, autocast=None, optimizer=torch.optim.AdamW):
    optimizer = optimizer([weight for weight in model.train().parameters() if weight.requires_grad], lr=1e-5)
    seconds = []
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 4):
        started = time.perf_counter()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    if sys.argv[2:]:
        print("\nREADINGS", json.dumps({"step": {"seconds": round(statistics.median(seconds), 5)}}))


def tokens(*shape):
    return torch.randint(5, 1000, shape).cuda()


def classify(model, shape, autocast=None, layout=torch.contiguous_format):
    inputs, labels = torch.randn(shape).cuda().to(memory_format=layout), torch.zeros(shape[0]).long().cuda()
    train(
        model.cuda().to(memory_format=layout), lambda model: functional.cross_entropy(model(inputs), labels), autocast
    )


def pictures(name, batch, autocast=None, layout=torch.contiguous_format):
    import torchvision

    classify(torchvision.models.get_model(name), (batch, 3, 224, 224), autocast, layout)


FAMILIES |= {
    "resnet": lambda: pictures("resnet50", 64),
    "resnet_half": lambda: pictures("resnet50", 64, HALF),
    "resnet_channels_last": lambda: pictures("resnet50", 64, HALF, torch.channels_last),
    "vgg": lambda: pictures("vgg16", 32),
    "efficientnet": lambda: pictures("efficientnet_b0", 64, HALF),
    "convnext": lambda: pictures("convnext_tiny", 32, BRAIN),
    "vit": lambda: pictures("vit_b_16", 32, BRAIN),
    "swin": lambda: pictures("swin_t", 32),
    "densenet": lambda: pictures("densenet121", 32),
    "mobilenet": lambda: pictures("mobilenet_v3_large", 128, BRAIN, torch.channels_last),
    "regnet": lambda: pictures("regnet_y_3_2gf", 32, HALF),
    "resnext": lambda: pictures("resnext50_32x4d", 48, None, torch.channels_last),
}


@family
def resnet_tuned():
    torch.backends.cudnn.benchmark = True
    pictures("resnet50", 64)


@family
def volumes():
    def block(into, out, stride):
        return nn.Conv3d(into, out, 3, stride, 1), nn.InstanceNorm3d(out, affine=True), nn.LeakyReLU()

    up = nn.ConvTranspose3d(60, 30, 2, 2)
    model = nn.Sequential(*block(1, 30, 1), *block(30, 60, 2), *block(60, 60, 1), up, nn.Conv3d(30, 14, 1)).cuda()
    scans = torch.randn(2, 1, 128, 128, 128).cuda()
    train(model, lambda model: model(scans).float().square().mean(), HALF)


@family
def video():
    import torchvision

    classify(torchvision.models.video.r3d_18(), (8, 3, 16, 112, 112), HALF)


@family
def segmentation():
    import torchvision

    model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None).cuda()
    images, labels = torch.randn(4, 3, 512, 512).cuda(), torch.zeros(4, 512, 512).long().cuda()
    train(model, lambda model: functional.cross_entropy(model(images)["out"], labels))


@family
def mask_rcnn():
    import torchvision

    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None).cuda()
    target = {
        "boxes": torch.tensor([[10.0, 10, 200, 300], [300, 200, 600, 400]]).cuda(),
        "labels": torch.tensor([1, 2]).cuda(),
        "masks": torch.ones(2, 480, 640, dtype=torch.uint8).cuda(),
    }
    images = list(torch.rand(2, 3, 480, 640).cuda())
    train(model, lambda model: sum(model(images, [target] * 2).values()))


@family
def unet():
    from diffusers import UNet2DConditionModel

    with torch.device("cuda"):
        model = UNet2DConditionModel(block_out_channels=(160, 320, 640, 640), cross_attention_dim=768)
        latents, text = torch.randn(8, 4, 64, 64), torch.randn(8, 77, 768)
    train(model, lambda model: model(latents, 10, text).sample.float().square().mean(), HALF)


@family
def autoencoder():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks).cuda()
    with torch.no_grad():
        model(torch.randn(2, 3, 512, 512).cuda())


def recurrent(cell, is_packed, autocast=None):
    model = nn.ModuleList([nn.Embedding(1000, 512), cell]).cuda()
    ids, lengths = tokens(64, 400), torch.linspace(400, 50, 64).long()

    def loss_of(model):
        inputs = model[0](ids)
        inputs = nn.utils.rnn.pack_padded_sequence(inputs, lengths, batch_first=True) if is_packed else inputs
        outputs = model[1](inputs)[0]
        return (outputs.data if is_packed else outputs).float().square().mean()

    train(model, loss_of, autocast)


FAMILIES |= {
    "lstm": lambda: recurrent(nn.LSTM(512, 1024, 3, batch_first=True, dropout=0.2), is_packed=False),
    "lstm_small": lambda: recurrent(nn.LSTM(512, 96, 2, batch_first=True, bidirectional=True), is_packed=False),
    "gru": lambda: recurrent(nn.GRU(512, 1536, batch_first=True), is_packed=False),
    "lstm_wide": lambda: recurrent(nn.LSTM(512, 2048, batch_first=True), is_packed=False, autocast=HALF),
    "gru_deep": lambda: recurrent(nn.GRU(512, 384, 4, bidirectional=True, dropout=0.1), is_packed=False),
    "lstm_projected": lambda: recurrent(nn.LSTM(512, 1024, 2, proj_size=320), is_packed=True),
    "elman": lambda: recurrent(nn.RNN(512, 640, 2), is_packed=False),
    "gru_packed": lambda: recurrent(nn.GRU(512, 768, 2, bidirectional=True), is_packed=True, autocast=HALF),
}


def built(kind, config, dtype=torch.float32, **settings):
    import transformers

    with torch.device("cuda"):
        return getattr(transformers, kind)._from_config(getattr(transformers, config)(**settings), dtype=dtype)


def padded(batch, length):
    mask = (torch.arange(length) < torch.linspace(length, length // 3, batch)[:, None]).long().cuda()
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


def supervised(model, autocast=None, optimizer=torch.optim.AdamW, **batch):
    train(model, lambda model: model(**batch).loss, autocast, optimizer)


@family
def whisper():
    model = built("WhisperForConditionalGeneration", "WhisperConfig", encoder_layers=8, decoder_layers=8)
    supervised(model, BRAIN, input_features=torch.randn(8, 80, 3000).cuda(), labels=tokens(8, 100))


@family
def wav2vec2():
    model = built("Wav2Vec2ForCTC", "Wav2Vec2Config", layerdrop=0.0, vocab_size=1000).cuda()
    supervised(model, HALF, input_values=torch.randn(8, 160_000).cuda(), labels=tokens(8, 80))


@family
def bert():
    model = built("BertForSequenceClassification", "BertConfig")
    supervised(model, HALF, **padded(32, 384), labels=torch.zeros(32).long().cuda())


@family
def deberta():
    settings = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 6, "intermediate_size": 3072}
    model = built("DebertaV2ForMaskedLM", "DebertaV2Config", **settings, relative_attention=True, pos_att_type=["c2p"])
    supervised(model, HALF, **padded(4, 512), labels=tokens(4, 512))


@family
def clip():
    images = torch.randn(64, 3, 224, 224).cuda()
    supervised(built("CLIPModel", "CLIPConfig"), BRAIN, **padded(64, 77), pixel_values=images, return_loss=True)


@family
def t5():
    supervised(
        built("T5ForConditionalGeneration", "T5Config", decoder_start_token_id=0),
        BRAIN,
        **padded(16, 512),
        labels=tokens(16, 128),
    )


def gpt2(wrap=lambda model: model):
    ids = tokens(4, 512)
    supervised(
        wrap(built("GPT2LMHeadModel", "GPT2Config", n_layer=4, use_cache=False)), BRAIN, input_ids=ids, labels=ids
    )


def on_one_rank(wrap):
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    gpt2(wrap)
    torch.distributed.destroy_process_group()


FAMILIES |= {
    "gpt2": gpt2,
    "compiled": lambda: gpt2(torch.compile),
    "cuda_graphs": lambda: gpt2(lambda model: torch.compile(model, mode="reduce-overhead")),
    "ddp": lambda: on_one_rank(nn.parallel.DistributedDataParallel),
}
SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6, "num_key_value_heads": 4}


def small_llama():
    return built("LlamaForCausalLM", "LlamaConfig", BRAIN, **SMALL_LLAMA)


def causal(model, optimizer=torch.optim.AdamW, is_padded=False):
    batch = padded(4, 2048) if is_padded else {"input_ids": tokens(4, 2048)}
    supervised(model, None, optimizer, **batch, labels=batch["input_ids"], use_cache=False)


FAMILIES |= {"llama": lambda: causal(small_llama()), "llama_padded": lambda: causal(small_llama(), is_padded=True)}


@family
def checkpointed():
    model = small_llama()
    model.gradient_checkpointing_enable()
    causal(model, torch.optim.Adafactor)


@family
def liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    causal(small_llama())


@family
def experts():
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
    causal(built("MixtralForCausalLM", "MixtralConfig", BRAIN, **sizes))


def quantised(optimizer, outliers=0, **settings):
    import tempfile

    import bitsandbytes
    import peft
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        small_llama().save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(
            folder, quantization_config=BitsAndBytesConfig(**settings), dtype=BRAIN
        )
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data[:outliers] = 20
    model = peft.prepare_model_for_kbit_training(model)
    causal(
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")), getattr(bitsandbytes.optim, optimizer)
    )


FAMILIES |= {
    "qlora": lambda: quantised("PagedAdamW8bit", load_in_4bit=True, bnb_4bit_compute_dtype=BRAIN),
    "int8": lambda: quantised("AdamW8bit", load_in_8bit=True),
    "int8_outliers": lambda: quantised("AdamW8bit", outliers=6, load_in_8bit=True),
}


@family
def beams():
    small_llama().eval().generate(**padded(8, 512), num_beams=4, min_new_tokens=200, max_new_tokens=200)


torch.manual_seed(0)
FAMILIES[sys.argv[1]]()
