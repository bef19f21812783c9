"""PyTorch models as people write them. Each takes a batch, and returns its loss."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from benchmarks.sizes import sized


@dataclass(frozen=True)
class Model:
    title: str
    layout: tuple[int, int, int]
    """Replicas, accumulation and micro-batch."""
    build: Callable[[], nn.Module]
    batch: Callable[[int], tuple[torch.Tensor, ...]]
    """Gives that many samples."""
    averages_over_batch: bool = False
    """Its batch norms see one micro-batch on a replica, so only PyTorch on micro-batches has the same losses."""
    adapt: Callable[..., None] | None = None
    """Changes the model and the `poptorch.Options` as an IPU's user would. PyTorch runs it unchanged."""


class Library(nn.Module):
    """A model of `transformers` without dropout, which takes its inputs by name."""

    def __init__(self, kind, names="input_ids labels", **sizes):
        super().__init__()
        kind = getattr(transformers, kind)
        config = kind.config_class(**sizes)
        for key, value in vars(config).items():
            if isinstance(value, float) and any(word in key for word in ("dropout", "pdrop", "layerdrop", "drop_path")):
                setattr(config, key, 0.0)
        config.use_cache = False
        self.model, self.names = kind(config), names.split()

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs))).loss


class Lstm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers, self.head = nn.LSTM(width, width, 2, batch_first=True), nn.Linear(width, 10)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.layers(x)[0].mean(1)), labels)


class MessagePassing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, 10)

    def forward(self, x, edges, labels):
        graphs, nodes, width = x.shape
        source, target = (edges + nodes * torch.arange(graphs)[:, None, None]).transpose(0, 1).flatten(1)
        x = x.flatten(0, 1)
        for message, update in zip(self.messages, self.updates):
            sent = message(torch.cat([x.index_select(0, source), x.index_select(0, target)], 1)).relu()
            received = torch.zeros_like(x).scatter_add(0, target[:, None].expand(-1, width), sent)
            x = x + update(received / 8).relu()
        return F.cross_entropy(self.head(x.view(graphs, nodes, width).mean(1)), labels)


class MaskedBert(nn.Module):
    """Predicts the tokens at some positions, as pre-training does."""

    def __init__(self, width, vocabulary):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
        self.whole = Library("BertForMaskedLM", num_hidden_layers=3, num_attention_heads=8, **sizes).model

    def forward(self, ids, positions, labels):
        states = self.whole.bert(ids).last_hidden_state
        masked = states.gather(1, positions[..., None].expand(-1, -1, states.shape[2]))
        return F.cross_entropy(self.whole.cls(masked).flatten(0, 1).float(), labels.flatten())

    def pipeline_in_float16(self, options):
        import poptorch

        bert = self.half().whole.bert
        for ipu, block in zip((0, 1, 2, 3, 0), (bert.embeddings, *bert.encoder.layer, self.whole.cls)):
            poptorch.BeginBlock(block, ipu_id=ipu)
        options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
        options.Precision.enableStochasticRounding(True)


def masked_tokens(length, masked, vocabulary):
    limits = (vocabulary, length), (length, masked), (vocabulary, masked)
    return lambda count: tuple(torch.randint(limit, (count, size)) for limit, size in limits)


def tokens(length, vocabulary):
    return lambda count: (torch.randint(vocabulary, (count, length)),) * 2


def labelled(*shape, classes=10):
    return lambda count: (torch.randn(count, *shape), torch.randint(classes, (count,)))


def graphs(nodes, edges, width):
    return lambda n: (torch.randn(n, nodes, width), torch.randint(nodes, (n, 2, edges)), torch.randint(10, (n,)))


def classifier(kind, **sizes):
    return lambda: Library(f"{kind}ForImageClassification", "pixel_values labels", num_labels=10, **sizes)


def decoder(kind, width, hidden, layers, heads, shared_heads, vocabulary, **more):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": sized(layers, 1)}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads, "vocab_size": vocabulary}
    return lambda: Library(f"{kind}ForCausalLM", max_position_embeddings=4096, **sizes, **more)


MODELS = {
    "lstm": Model(
        "2-layer LSTM of width 256, length 64", (16, 1, 4), lambda: Lstm(sized(256, 8)), labelled(64, sized(256, 8))
    ),
    "mixtral": Model(
        "Mixtral of width 256, 2 of 8 experts, length 64",
        (16, 1, 1),
        decoder("Mixtral", 256, 512, 4, 4, 2, 4096, num_local_experts=8, num_experts_per_tok=2),
        tokens(64, 4096),
    ),
    "graph": Model(
        "message passing; 256 nodes, 2,048 edges, width 128",
        (16, 1, 2),
        lambda: MessagePassing(128),
        graphs(256, 2048, 128),
    ),
    "convnext": Model(
        "small ConvNeXt at 96 x 96",
        (8, 1, 2),
        classifier("ConvNext", hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 4, 2]),
        labelled(3, 96, 96),
    ),
    "mobilenet": Model(
        "MobileNetV2 at 64 x 64", (8, 1, 4), classifier("MobileNetV2"), labelled(3, 64, 64), averages_over_batch=True
    ),
    "vit": Model(
        "ViT of width 192 at 128 x 128",
        (16, 2, 1),
        classifier("ViT", hidden_size=192, intermediate_size=768, num_attention_heads=3, image_size=128),
        labelled(3, 128, 128),
    ),
    "llama": Model(
        "Llama of width 576, length 64", (16, 1, 1), decoder("Llama", 576, 1536, 8, 9, 3, 8192), tokens(64, 8192)
    ),
    "long": Model(
        "the same with 2 layers, length 4,096",
        (1, 1, 1),
        decoder("Llama", 576, 1536, 2, 9, 3, 8192),
        tokens(4096, 8192),
    ),
    "deep": Model(
        "Llama of 32 layers and width 64, length 16",
        (8, 1, 1),
        decoder("Llama", 64, 128, 32, 4, 4, 256),
        tokens(16, 256),
    ),
    "bert": Model(
        "BERT of width 64 in float16, with stochastic rounding and a pipeline",
        (1, 16, 1),
        lambda: MaskedBert(64, 30522),
        masked_tokens(128, 20, 30522),
        adapt=MaskedBert.pipeline_in_float16,
    ),
}
