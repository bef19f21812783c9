"""Models from `transformers`, as they are, reach PyTorch's weights on 4 replicas with accumulation."""

import peft
import pytest
import torch
import transformers as hf

import poptorch
from tests.frontends.poptorch.support import assert_trains_like_pytorch, replicated

SAMPLES, LENGTH, VOCABULARY = 16, 6, 40
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def ids():
    return torch.randint(3, VOCABULARY, (SAMPLES, LENGTH))


def text():
    """Rows of different lengths, so that masks and ignored labels differ between micro-batches."""
    tokens, mask = ids(), torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (SAMPLES, 1))
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def images():
    return {"pixel_values": torch.randn(SAMPLES, 3, 32, 32), "labels": torch.randint(3, (SAMPLES,))}


def speech():
    return {"input_features": torch.randn(SAMPLES, 4, 16), "labels": ids()}


def gpt2(**more):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **TOKENS, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **more))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def mixtral():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, **experts, output_router_logits=True))


def checkpointed_opt():
    """Its LayerDrop draws a number even if the probability is 0."""
    sizes = {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.OPTForCausalLM(hf.OPTConfig(**sizes, vocab_size=VOCABULARY, max_position_embeddings=8, dropout=0.0))
    model.gradient_checkpointing_enable()
    return model


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=VOCABULARY))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, patch_size=16, num_labels=3))


def whisper():
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    }
    lengths = {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 8, "vocab_size": VOCABULARY}
    return hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**sizes, **lengths, **TOKENS, d_model=16, decoder_start_token_id=1)
    )


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3)
    return hf.ResNetForImageClassification(config)


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )


class Loss(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs))).loss


CASES = [
    *((build, text) for build in (gpt2, llama, mixtral, checkpointed_opt, t5, bert, lora)),
    (vit, images),
    (resnet, images),
    (whisper, speech),
]


@pytest.mark.parametrize(("build", "data"), CASES, ids=[build.__name__ for build, _ in CASES])
def test_three_steps_reach_pytorch_s_weights(build, data):
    torch.manual_seed(0)
    inputs = data()
    model = Loss(build().train(), list(inputs))
    frozen = {name: x.clone() for name, x in model.named_parameters() if not x.requires_grad}
    assert frozen or build is not lora
    assert_trains_like_pytorch(
        model,
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01),
        list(inputs.values()),
        replicated(4, accumulation=2),
        rtol=1e-4,
        atol=2e-5,
    )
    assert all(torch.equal(model.get_parameter(name), x) for name, x in frozen.items())


def test_a_model_is_called_by_keyword_returns_its_own_output_class_and_saves_itself(tmp_path):
    torch.manual_seed(0)
    model, inputs = gpt2(), text()
    expected = model(**inputs)
    executor = poptorch.trainingModel(model, replicated(4))
    output = executor(**inputs)
    assert type(output) is type(expected) and output.loss.shape == (4,)
    torch.testing.assert_close(output.logits, expected.logits)

    model.save_pretrained(tmp_path)
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not torch.allclose(loaded(**inputs).logits, expected.logits, atol=1e-4)
    torch.testing.assert_close(executor(**inputs).logits, loaded(**inputs).logits)


def test_a_bfloat16_model_learns():
    torch.manual_seed(0)
    model, inputs = llama().bfloat16(), text()
    expected = model(**inputs).logits
    executor = poptorch.trainingModel(model, replicated(2), poptorch.optim.AdamW(model.parameters(), lr=0.01))
    first, *_, last = (executor(**inputs, use_cache=False) for _ in range(10))
    torch.testing.assert_close(first.logits, expected, rtol=0.05, atol=0.01)
    assert last.loss.mean() < first.loss.mean() - 0.3
    assert model.lm_head.weight.dtype == torch.bfloat16
