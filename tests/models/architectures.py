"""Small random models of well-known architectures, each of which returns its own loss."""

import torch
import transformers
from torch import nn

VOCABULARY, LENGTH, CLASSES = 37, 8, 5
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False, **_SIZES}


def _gpt2():
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=1, eos_token_id=1, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def _t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    # PyTorch's exporter fails on T5's scaled_dot_product_attention, whose mask is a position bias that learns.
    config = transformers.T5Config(**sizes, dropout_rate=0.0, use_cache=False, attn_implementation="eager")
    return transformers.T5ForConditionalGeneration(config)


def _bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=LENGTH, **_SIZES, **_NO_DROPOUT)
    return transformers.BertForMaskedLM(config)


def _vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=CLASSES, **_SIZES, **_NO_DROPOUT)
    return transformers.ViTForImageClassification(config)


def _resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=CLASSES))


def _mixtral():
    # The default experts loop over those that were chosen, which depends on the data.
    config = transformers.MixtralConfig(**_DECODER, num_local_experts=4, experts_implementation="batched_mm")
    return transformers.MixtralForCausalLM(config)


ARCHITECTURES = {
    "gpt2": _gpt2,
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER)),
    "t5": _t5,
    "bert": _bert,
    "vit": _vit,
    "resnet": _resnet,
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_DECODER, head_dim=8)),
    "mixtral": _mixtral,
}


class WithLoss(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net, self.name = ARCHITECTURES[name](), name
        self.takes_images = self.net.main_input_name == "pixel_values"

    def forward(self, x, labels):
        logits = self.net(x, **({"decoder_input_ids": x} if self.name == "t5" else {})).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten())

    def batch(self, size, dtype):
        if self.takes_images:
            return torch.randn(size, 3, 16, 16).to(dtype), torch.randint(CLASSES, (size,))
        return torch.randint(VOCABULARY, (size, LENGTH)), torch.randint(VOCABULARY, (size, LENGTH))
