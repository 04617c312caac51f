"""Seeded random tensors for a config, and their fp8 form."""

import torch

from tiny_configs import FP8_BLOCK, Json
from tiny_tokenizer import VOCAB_SIZE

Tensors = dict[str, torch.Tensor]

# Standard deviations. Attention must be peaked, or position errors average away.
LOGIT_SPREAD = 2.0
QUERY_KEY_GAIN = 1.25
BRANCH_GAIN = 0.6
ROUTER_GAIN = 1.5
NORM_SPREAD = 0.3
BIAS_SPREAD = 0.6
VALUE_BIAS_SPREAD = 0.15
ROUTING_BIAS_SPREAD = 0.2

FP8_MAX = 448.0
# Scales are up to this many octaves larger than they need be, so that a neighbour's is far off.
FP8_SCALE_OCTAVES = 3.0
UNQUANTISED_MATRICES = ("embed_tokens", "lm_head", "mlp.gate", "weights_proj", "eh_proj")


class RandomWeights:
    """Builds a checkpoint's tensors under the names they have on the hub."""

    def __init__(self, config: Json, printable_ids: list[int], seed: int) -> None:
        self.config = config
        self.hidden: int = config["hidden_size"]
        self.generator = torch.Generator().manual_seed(seed)
        self.tensors: Tensors = {}
        self.embedding_and_head(printable_ids)
        for index in range(config["num_hidden_layers"]):
            self.layer(index)
        if config.get("num_nextn_predict_layers"):
            self.prediction_layer(config["num_hidden_layers"])
        if config["model_type"] == "gemma2":
            self.as_gemma()

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator)

    def store(self, name: str, values: torch.Tensor) -> None:
        self.tensors[name] = values.to(torch.bfloat16)

    def linear(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        self.store(f"{name}.weight", self.normal(outputs, inputs) * gain / inputs**0.5)

    def norm(self, name: str, size: int, gain: float | torch.Tensor = 1.0) -> None:
        self.store(f"{name}.weight", gain * (1 + NORM_SPREAD * self.normal(size)))

    def bias(self, name: str, size: int, spread: float = BIAS_SPREAD) -> None:
        self.store(f"{name}.bias", spread * self.normal(size))

    def embedding_and_head(self, printable_ids: list[int]) -> None:
        # Other rows are damped, so that greedy text is printable ASCII and never ends early.
        row_gain = torch.full((VOCAB_SIZE, 1), 0.25)
        row_gain[printable_ids] = 1.0
        self.store("model.embed_tokens.weight", self.normal(VOCAB_SIZE, self.hidden) * row_gain)
        if not self.config["tie_word_embeddings"]:
            self.store("lm_head.weight", self.normal(VOCAB_SIZE, self.hidden) * row_gain)
        # Mixed signs keep a tied head from predicting its own input for ever.
        signs = self.normal(self.hidden).sign()
        self.norm("model.norm", self.hidden, signs * LOGIT_SPREAD / self.hidden**0.5)

    def layer(self, index: int) -> None:
        config, name = self.config, f"model.layers.{index}"
        self.norm(f"{name}.input_layernorm", self.hidden)
        self.norm(f"{name}.post_attention_layernorm", self.hidden)
        if config["model_type"] == "glm_moe_dsa":
            self.latent_attention(f"{name}.self_attn")
            if index >= config["num_hidden_layers"] or config["indexer_types"][index] == "full":
                self.indexer(f"{name}.self_attn.indexer")
        else:
            self.grouped_attention(f"{name}.self_attn")
        if "moe_intermediate_size" in config and index >= config.get("first_k_dense_replace", 0):
            self.experts(f"{name}.mlp")
        else:
            self.mlp(f"{name}.mlp", config["intermediate_size"], BRANCH_GAIN)

    def prediction_layer(self, index: int) -> None:
        """GLM's extra multi-token prediction layer, which plain decoding must skip."""
        self.layer(index)
        name = f"model.layers.{index}"
        self.linear(f"{name}.eh_proj", self.hidden, 2 * self.hidden)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            self.norm(f"{name}.{norm}", self.hidden)

    def as_gemma(self) -> None:
        """Adds the further norms, and undoes what Gemma's code adds to gains and multiplies embeddings by."""
        for index in range(self.config["num_hidden_layers"]):
            self.norm(f"model.layers.{index}.pre_feedforward_layernorm", self.hidden)
            self.norm(f"model.layers.{index}.post_feedforward_layernorm", self.hidden, BRANCH_GAIN)
        for name, tensor in self.tensors.items():
            scale = {"model.embed_tokens.weight": -0.5, "model.norm.weight": 0.5}.get(name, 0.0)
            self.store(name, tensor.float() * self.hidden**scale - float("norm" in name))

    def grouped_attention(self, name: str) -> None:
        config = self.config
        head_dim = config.get("head_dim", self.hidden // config["num_attention_heads"])
        query_size = config["num_attention_heads"] * head_dim
        kv_size = config["num_key_value_heads"] * head_dim
        has_head_norms = config["model_type"].startswith("qwen3")
        gain = 0.5 if has_head_norms else QUERY_KEY_GAIN
        self.linear(f"{name}.q_proj", query_size, self.hidden, gain)
        self.linear(f"{name}.k_proj", kv_size, self.hidden, gain)
        self.linear(f"{name}.v_proj", kv_size, self.hidden)
        self.linear(f"{name}.o_proj", self.hidden, query_size, BRANCH_GAIN)
        if has_head_norms:
            self.norm(f"{name}.q_norm", head_dim, QUERY_KEY_GAIN)
            self.norm(f"{name}.k_norm", head_dim, QUERY_KEY_GAIN)
        if config["model_type"] == "qwen2":
            self.bias(f"{name}.q_proj", query_size)
            self.bias(f"{name}.k_proj", kv_size)
            self.bias(f"{name}.v_proj", kv_size, VALUE_BIAS_SPREAD)

    def latent_attention(self, name: str) -> None:
        config = self.config
        heads, value_dim = config["num_attention_heads"], config["v_head_dim"]
        query_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        latent_size = kv_rank + config["qk_rope_head_dim"]
        expanded_size = heads * (config["qk_nope_head_dim"] + value_dim)
        self.linear(f"{name}.q_a_proj", query_rank, self.hidden, 0.5)
        self.norm(f"{name}.q_a_layernorm", query_rank)
        self.linear(f"{name}.q_b_proj", heads * config["qk_head_dim"], query_rank)
        self.linear(f"{name}.kv_a_proj_with_mqa", latent_size, self.hidden, 1.5)
        self.norm(f"{name}.kv_a_layernorm", kv_rank)
        self.linear(f"{name}.kv_b_proj", expanded_size, kv_rank)
        self.linear(f"{name}.o_proj", self.hidden, heads * value_dim, BRANCH_GAIN)

    def indexer(self, name: str) -> None:
        heads, head_dim = self.config["index_n_heads"], self.config["index_head_dim"]
        self.linear(f"{name}.wq_b", heads * head_dim, self.config["q_lora_rank"])
        self.linear(f"{name}.wk", head_dim, self.hidden)
        self.norm(f"{name}.k_norm", head_dim)
        self.bias(f"{name}.k_norm", head_dim)
        self.linear(f"{name}.weights_proj", heads, self.hidden)

    def mlp(self, name: str, size: int, gain: float) -> None:
        self.linear(f"{name}.gate_proj", size, self.hidden)
        self.linear(f"{name}.up_proj", size, self.hidden)
        self.linear(f"{name}.down_proj", self.hidden, size, gain)

    def experts(self, name: str) -> None:
        config = self.config
        count = config.get("n_routed_experts") or config["num_experts"]
        size = config["moe_intermediate_size"]
        gain = BRANCH_GAIN / config.get("routed_scaling_factor", 1.0)
        self.linear(f"{name}.gate", count, self.hidden, ROUTER_GAIN)
        for expert in range(count):
            self.mlp(f"{name}.experts.{expert}", size, gain)
        if config["model_type"] == "glm_moe_dsa":
            self.mlp(f"{name}.shared_experts", size * config["n_shared_experts"], BRANCH_GAIN)
            # The one tensor that the releases store as f32.
            routing_bias = ROUTING_BIAS_SPREAD * self.normal(count)
            self.tensors[f"{name}.gate.e_score_correction_bias"] = routing_bias


def for_each_weight(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Each weight's scale, from each block's."""
    spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return spread[: shape[0], : shape[1]]


def quantised(tensors: Tensors, seed: int) -> Tensors:
    """Stores the layers' matrices as GLM-5.3 does: e4m3, with an f32 scale for each block."""
    generator = torch.Generator().manual_seed(seed)
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != 2 or name.removesuffix(".weight").endswith(UNQUANTISED_MATRICES):
            continue
        weights = tensor.float()
        peaks = torch.nn.functional.max_pool2d(weights.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
        octaves = FP8_SCALE_OCTAVES * torch.rand(peaks.shape, generator=generator)
        scales = peaks / FP8_MAX * 2**octaves
        stored[name] = (weights / for_each_weight(scales, weights.shape)).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
    return stored


def dequantised(tensors: Tensors) -> Tensors:
    """The f32 matrices that fp8 ones stand for, and the other tensors as they are."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale_inv")}
    for name, tensor in plain.items():
        if tensor.dtype == torch.float8_e4m3fn:
            scales = for_each_weight(tensors[f"{name}_scale_inv"], tensor.shape)
            plain[name] = tensor.float() * scales
    return plain
