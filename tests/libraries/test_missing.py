"""What a login node lacks: packages that take a GPU machine to install, and a model's weights."""

import importlib.util
import json

import pytest
from rehearsals import MIB

pytestmark = pytest.mark.skipif(
    any(map(importlib.util.find_spec, ("flash_attn", "xformers"))), reason="a true package would be used"
)

CONFIG = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 1000, "hidden_size": 512, "intermediate_size": 512}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0}
PADDED_STEP = """
    import sys, torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", attn_implementation=sys.argv[1], dtype="auto")
    tokens = torch.ones(2, 4096, dtype=torch.int64, device="cuda")
    tokens[1, 100:] = 0
    model.cuda().train()(tokens, attention_mask=tokens, labels=tokens).loss.backward()
"""


def test_flash_attention_is_rehearsed_from_a_config_alone(project):
    project.write("llama/config.json", json.dumps(CONFIG))
    project.write("train.py", PADDED_STEP)
    flash = project.check("train.py", "flash_attention_2", gpu="l4").fits()
    assert flash.notes("flash-attn is not installed here")
    assert flash.notes("llama has a config and no weights")
    plain = project.check("train.py", "sdpa", gpu="l4").fits()
    assert not plain.notes("flash-attn")
    assert plain.peak_bytes - flash.peak_bytes > 2 * 4096 * 4096 * 2  # it builds no mask
    assert "Ampere" in project.check("train.py", "flash_attention_2", gpu="t4").report["error"]["message"]
    assert [path.name for path in (project.folder / "llama").iterdir()] == ["config.json"]


def test_modernbert_finds_what_it_imports_of_flash_attention(project):
    """On transformers 4.57 that includes the rotary embeddings."""
    script = """
        import torch, transformers
        config = transformers.ModernBertConfig(num_hidden_layers=2, reference_compile=False)
        model = transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2", dtype="bfloat16")
        tokens = torch.ones(2, 512, dtype=torch.int64, device="cuda")
        model.cuda()(tokens, attention_mask=tokens).last_hidden_state.sum().backward()

        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
        from flash_attn.ops.triton.rotary import apply_rotary
        qkv = torch.empty(2, 4096, 3, 4, 64, device="cuda")
        before, rotary = torch.cuda.memory_allocated(), RotaryEmbedding(64)
        assert rotary(qkv) is qkv and apply_rotary(qkv, None, None, inplace=True) is qkv
        assert torch.cuda.memory_allocated() - before == 2 * 4096 * 32 * 4
        assert apply_rotary_emb(qkv, None, None).data_ptr() != qkv.data_ptr()
    """
    project.rehearse(script, gpu="l4").fits()


def test_folder_without_weights_is_loaded_like_one_with_them(project):
    project.write("bare/config.json", json.dumps(CONFIG))
    project.write("bare/model.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    script = """
        import torch, transformers
        from transformers import LlamaForSequenceClassification as Model

        def loading_peak(folder):
            torch.cuda.reset_peak_memory_stats()
            quantised = transformers.BitsAndBytesConfig(load_in_4bit=True)
            model = Model.from_pretrained(folder, num_labels=5, quantization_config=quantised, dtype="auto")
            assert model.score.weight.shape == (5, 512) and model.dtype is torch.bfloat16
            return torch.cuda.max_memory_allocated(), model.get_memory_footprint()

        Model(transformers.AutoConfig.from_pretrained("bare", num_labels=5)).bfloat16().save_pretrained("whole")
        bare = loading_peak("bare")
        __import__("gc").collect()
        assert bare == loading_peak("whole")
    """
    outcome = project.rehearse(script, gpu="l4").fits()
    assert outcome.notes("bare has a config and no weights")
    assert not outcome.notes("whole has")


def test_stand_ins_allocate_what_the_packages_source_says(project):
    script = """
        import importlib.metadata, torch
        from oomless.child.integrations.missing_packages import provide
        provide("flash_attn"), provide("xformers")
        import flash_attn, xformers.ops
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__

        def peak_in_queries(attend, *shapes, dtype=torch.bfloat16):
            tensors = [torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
            seed = torch.empty(Q, dtype=dtype, device="cuda")
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            out = attend(*tensors)
            out.backward(seed.view(out.shape))
            return round((torch.cuda.max_memory_allocated() - before) / seed.nbytes, 1)

        Q, SHARED = (2, 4096, 16, 128), (2, 4096, 4, 128)
        # The output, three gradients, and the queries' gradient again in float32.
        assert peak_in_queries(flash_attn.flash_attn_func, Q, Q, Q) == 6.0
        assert peak_in_queries(xformers.ops.memory_efficient_attention, Q, Q, Q) == 6.0
        # Shared keys and values get a gradient for each head first.
        assert peak_in_queries(flash_attn.flash_attn_func, Q, SHARED, SHARED) == 6.5
        # 58 processors over 32 heads make two accumulators.
        assert peak_in_queries(lambda *qkv: flash_attn.flash_attn_func(*qkv, deterministic=True), Q, Q, Q) == 8.0
        assert not torch.are_deterministic_algorithms_enabled()
        starts, rows = torch.tensor([0, 4096, 8192], dtype=torch.int32).cuda(), (8192, 16, 128)
        varied = lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, starts, starts, 4096, 4096, causal=True)
        assert peak_in_queries(varied, rows, rows, rows) == 6.1
        flat = [(32, 4096, 128)] * 3  # in float32, which FlashAttention does not take
        assert 4 <= peak_in_queries(xformers.ops.memory_efficient_attention, *flat, dtype=torch.float32) < 6.2
    """
    project.rehearse(script, gpu="l4").fits()


ATTENTION = """
    import torch
    try:
        from xformers.ops import memory_efficient_attention as attend
    except ImportError:
        OTHERWISE
    q = torch.ones(8, 4096, 64, device="cuda", requires_grad=True)
    attend(q, q, q).sum().backward()
"""


@pytest.mark.slow
def test_stand_in_is_given_only_to_a_script_that_cannot_do_without(project):
    falling_back = project.rehearse(
        ATTENTION.replace("OTHERWISE", "attend = lambda q, k, v: (q @ k.mT).softmax(-1) @ v")
    )
    assert falling_back.failure["requested_bytes"] == 512 * MIB
    insisting = project.rehearse(ATTENTION.replace("OTHERWISE", "raise ValueError('Please install xFormers')"))
    assert insisting.fits().notes("xformers is not installed here")


def test_package_without_a_stand_in_is_named_with_the_way_out(project):
    outcome = project.rehearse("import torch, mamba_ssm_of_ours.ops")
    assert (outcome.status, outcome.verdict) == (2, "error")
    assert "lacks mamba_ssm_of_ours" in outcome.report["reason"]
    assert "--python" in outcome.report["reason"]
