"""The benchmarked models' dimensions, and the least work that running them takes."""

from dataclasses import dataclass

BF16_BYTES = 2


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + 3 * self.ffn)

    @property
    def decode_bytes(self) -> int:
        """What one decode step must read: every matrix but the embedding table. KV is left out."""
        return BF16_BYTES * (self.layers * self.layer_weights + self.vocab * self.hidden)

    def prefill_flops(self, tokens: int) -> int:
        """Multiplies and adds, with causal attention as half a square and logits for one token."""
        attention = 2 * tokens * tokens * self.heads * self.head_dim
        layer = 2 * tokens * self.layer_weights + attention
        return self.layers * layer + 2 * self.vocab * self.hidden


# By the name of the binary that serves each.
SHAPES = {
    "smollm2-h100": Shape(49_152, 576, 30, 9, 3, 64, 1_536),
    "llama-1b": Shape(128_256, 2_048, 16, 32, 8, 64, 8_192),
    "llama-8b": Shape(128_256, 4_096, 32, 32, 8, 128, 14_336),
}


@dataclass(frozen=True)
class Sizes:
    """What both engines are timed on."""

    decode_prompt: int
    decode_tokens: int
    batch: int
    prefill_tokens: int
    copy_bytes: int
    matmul_side: int
    rounds: int


FULL = Sizes(128, 128, 32, 4_096, 2 << 30, 8_192, 3)
REHEARSAL = Sizes(2, 3, 2, 17, 1 << 20, 64, 1)
