"""captioner's Transformer in PyTorch, with SDPA and a KV cache.

An image's keys and values are projected once for all of its captions, a batch is padded only to its
longest caption, and the output layer skips padding. Dropout rates are captioner's defaults.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import interchange, synthetic
from benchmarks.interchange import Weights
from benchmarks.workload import CAPTIONS_PER_IMAGE
from captioner.config import Config, Model
from captioner.models.vocabulary import EOS

DEFAULT_CONFIG = Config()
_LAYER_NORM_NAMES = {
    "self_qkv.0": "self_norm",
    "cross_query.0": "cross_norm",
    "feed_forward.0": "feed_norm",
}
"""Maps a layer's norms to captioner's names."""
_LAYER_LINEAR_NAMES = {
    "self_qkv.1": ("self_attention", "query key value"),
    "self_output": ("self_attention", "output"),
    "cross_query.1": ("cross_attention", "query"),
    "cross_kv": ("cross_attention", "key value"),
    "cross_output": ("cross_attention", "output"),
    "feed_forward.1": ("feed_forward", "expand"),
    "feed_forward.3": ("feed_forward", "contract"),
}
"""Maps a layer's linear modules to captioner's block, and the projections fused from it."""


class DecoderLayer(nn.Module):
    def __init__(self, model: Model):
        super().__init__()
        size, hidden_size, self.head_count = model.size, model.feed_forward, model.heads
        self.self_qkv = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.cross_query = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size))
        self.cross_kv = nn.Linear(size, 2 * size)
        self.self_output, self.cross_output = nn.Linear(size, size), nn.Linear(size, size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size),
            nn.Linear(size, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, size),
        )
        self.dropout = nn.Dropout(DEFAULT_CONFIG.xe.dropout)

    def split_heads(self, x: Tensor, projection_count: int) -> Tensor:
        """Reshapes fused projections to `[projections, batch, heads, length, head_size]`."""
        return x.unflatten(-1, (projection_count, self.head_count, -1)).permute(2, 0, 3, 1, 4)

    def forward(
        self, x: Tensor, image_kv: Tensor, kv_cache: Tensor | None, position: int
    ) -> Tensor:
        """`x` is `[images * captions, length, size]`. With `kv_cache`, its length is 1."""
        qkv = self.split_heads(self.self_qkv(x), 3)
        if kv_cache is None:
            attended = functional.scaled_dot_product_attention(*qkv, is_causal=True)
        else:
            kv_cache[..., position : position + 1, :] = qkv[1:]
            keys, values = kv_cache[..., : position + 1, :]
            attended = functional.scaled_dot_product_attention(qkv[0], keys, values)
        x = x + self.dropout(self.self_output(attended.transpose(1, 2).flatten(2)))
        # All of an image's captions are one query sequence for its keys and values.
        queries = self.cross_query(x).view(image_kv.shape[1], -1, x.shape[-1])
        queries = self.split_heads(queries, 1).squeeze(0)
        attended = functional.scaled_dot_product_attention(queries, *image_kv)
        x = x + self.dropout(self.cross_output(attended.transpose(1, 2).reshape(x.shape)))
        return x + self.dropout(self.feed_forward(x))


class CaptionTransformer(nn.Module):
    def __init__(
        self, model: Model, vocab_size: int, max_length: int, region_count: int, feature_size: int
    ):
        super().__init__()
        size = model.size
        self.region_projection, self.region_norm = nn.Linear(feature_size, size), nn.LayerNorm(size)
        self.region_positions = nn.Parameter(0.2 * torch.randn(region_count, size))
        self.summary = nn.Sequential(nn.Linear(feature_size, size), nn.LayerNorm(size))
        self.embedding = nn.Parameter(0.02 * torch.randn(vocab_size, size))
        self.positions = nn.Parameter(0.2 * torch.randn(max_length, size))
        self.layers = nn.ModuleList(DecoderLayer(model) for _ in range(model.layers))
        self.norm, self.bias = nn.LayerNorm(size), nn.Parameter(torch.zeros(vocab_size))
        self.dropout = nn.Dropout(DEFAULT_CONFIG.xe.dropout)
        self.feature_dropout = nn.Dropout(DEFAULT_CONFIG.xe.feature_dropout)
        nn.init.constant_(self.summary[1].weight, 0.3)

    def calibrate_sample_lengths(self) -> None:
        weights = {path: weight.numpy() for path, weight in self.state_dict().items()}
        patterns = "_output.", "feed_forward.3.", "summary.1."
        residual_weights = [
            weights[path].T for path in weights if any(pattern in path for pattern in patterns)
        ]
        synthetic.calibrate_sample_lengths(
            weights["embedding"], weights["positions"], weights["bias"], residual_weights
        )

    def load_captioner_weights(self, weights: Weights) -> None:
        norm_names = {
            "norm": "norm",
            "region_norm": "regions.norm",
            "summary.1": "regions.summary_norm",
        }
        linear_names = {
            "region_projection": ("regions", "project"),
            "summary.0": ("regions", "summarise"),
        }
        for layer in (f"layers.{index}" for index in range(len(self.layers))):
            for module, name in _LAYER_NORM_NAMES.items():
                norm_names[f"{layer}.{module}"] = f"{layer}.{name}"
            for module, (block, projections) in _LAYER_LINEAR_NAMES.items():
                linear_names[f"{layer}.{module}"] = f"{layer}.{block}", projections

        state = {
            "embedding": weights["embedding"],
            "positions": weights["places"],
            "bias": weights["bias"],
            "region_positions": weights["regions.places"],
        }
        for module, name in norm_names.items():
            state[f"{module}.weight"] = weights[f"{name}.scale"]
            state[f"{module}.bias"] = weights[f"{name}.bias"]
        for module, (block, projections) in linear_names.items():
            kernel, bias = interchange.fuse_projections(weights, block, projections)
            state |= {f"{module}.weight": kernel, f"{module}.bias": bias}
        self.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})

    def encode_features(self, features: Tensor) -> list[Tensor]:
        """Returns the memory: one summary per caption, then each layer's image keys and values."""
        x = self.feature_dropout(features)
        regions = functional.gelu(self.region_projection(x)) + self.region_positions
        regions = self.region_norm(regions)
        summary = self.summary(x[:, :1]).repeat_interleave(CAPTIONS_PER_IMAGE, dim=0)
        return [summary, *(layer.split_heads(layer.cross_kv(regions), 2) for layer in self.layers)]

    def forward(
        self,
        memory: list[Tensor],
        tokens: Tensor,
        kv_caches: Tensor | None = None,
        position: int = 0,
    ) -> Tensor:
        summary, *image_kvs = memory
        x = functional.embedding(tokens, self.embedding) * self.embedding.shape[1] ** 0.5
        x = self.dropout(x + self.positions[position : position + tokens.shape[1]] + summary)
        for index, (layer, image_kv) in enumerate(zip(self.layers, image_kvs, strict=True)):
            x = layer(x, image_kv, None if kv_caches is None else kv_caches[index], position)
        return x

    def compute_logits(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.embedding, self.bias)

    def compute_token_losses(
        self, memory: list[Tensor], tokens: Tensor, lengths: Tensor, label_smoothing: float = 0
    ) -> Tensor:
        """Returns the cross-entropy of each non-padding token, under teacher forcing."""
        tokens = tokens[:, : lengths.max()]
        token_mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        x = self(memory, functional.pad(tokens[:, :-1], (1, 0), value=EOS))
        return self.compute_cross_entropy(x[token_mask], tokens[token_mask], label_smoothing)

    def compute_cross_entropy(self, x: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        return functional.cross_entropy(
            self.compute_logits(x), targets, reduction="none", label_smoothing=label_smoothing
        )

    @torch.no_grad()
    def sample_captions(self, memory: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns tokens and lengths. Decoding stops once every sample has emitted EOS."""
        summary, image_kv = memory[:2]
        row_count, max_length = len(summary), len(self.positions)
        _, _, head_count, _, head_size = image_kv.shape
        cache_shape = len(self.layers), 2, row_count, head_count, max_length, head_size
        kv_caches = image_kv.new_empty(cache_shape)
        tokens = summary.new_full((row_count, max_length + 1), EOS, dtype=torch.long)
        lengths, is_active = torch.zeros_like(tokens[:, 0]), tokens[:, 0] == EOS
        for position in range(max_length):
            x = self.forward(memory, tokens[:, position, None], kv_caches, position)[:, 0]
            # Inverse-CDF sampling is several times faster than `multinomial` on a CPU.
            cdf = self.compute_logits(x).float().softmax(dim=-1).cumsum(dim=-1)
            next_tokens = torch.searchsorted(cdf, torch.rand_like(cdf[:, -1:]) * cdf[:, -1:])[:, 0]
            tokens[:, position + 1] = next_tokens
            lengths += is_active
            is_active &= next_tokens != EOS
            if not is_active.any():
                break
        return tokens[:, 1:], lengths
