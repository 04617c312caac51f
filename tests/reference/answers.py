"""Runs a model in transformers, and writes its answers as an expected.json."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from near_ties import NarrowestChoice
from tiny_configs import Json

GREEDY_STEPS = 24
DECIMALS = 5


def load_model(source: str, dtype: torch.dtype) -> PreTrainedModel:
    """Loads a model, and fails if transformers would invent or drop a decoder tensor."""
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, output_loading_info=True
    )
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default one leaves the cap out.
    prediction_layer = f"model.layers.{model.config.num_hidden_layers}."
    unused = [key for key in report["unexpected_keys"] if not key.startswith(prediction_layer)]
    if report["missing_keys"] or unused:
        raise SystemExit(f"{source}: missing {report['missing_keys']}, unused {unused}")
    return model.eval()


def logprob_table(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    """Row i is the distribution of the token that follows ids[i]."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)


def sequence_logprobs(table: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """The log-probability of each token but the first, given those before it."""
    return table[torch.arange(len(ids) - 1), torch.tensor(ids[1:], dtype=torch.long)]


def greedy_ids(model: PreTrainedModel, prompt_ids: list[int], steps: int) -> list[int]:
    prompt = torch.tensor([prompt_ids])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=steps,
        do_sample=False,
        repetition_penalty=1.0,
    )
    return output[0, len(prompt_ids) :].tolist()


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, DECIMALS) for value in values.tolist()]


@dataclass
class Prompt:
    """One of `ids`, `text` and `messages` is given."""

    name: str
    ids: list[int] | None = None
    text: str | None = None
    messages: list[dict[str, str]] | None = None
    steps: int = GREEDY_STEPS

    def encode(self, tokenizer: PreTrainedTokenizerBase) -> Json:
        if self.messages is not None:
            text = tokenizer.apply_chat_template(
                self.messages, tokenize=False, add_generation_prompt=True
            )
            ids = tokenizer.encode(text, add_special_tokens=False)
            return {"messages": self.messages, "text": text, "prompt_ids": ids}
        if self.text is not None:
            return {"text": self.text, "prompt_ids": tokenizer.encode(self.text)}
        return {"prompt_ids": self.ids}


def run_case(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, choices: NarrowestChoice
) -> Json:
    case: Json = {"name": prompt.name} | prompt.encode(tokenizer)
    prompt_ids = case["prompt_ids"]
    continuation = greedy_ids(model, prompt_ids, prompt.steps)
    with choices:
        table = logprob_table(model, prompt_ids + continuation)
    best = table[len(prompt_ids) - 1 : -1].topk(5)
    if best.indices[:, 0].tolist() != continuation:
        raise SystemExit(f"{prompt.name}: cached and uncached greedy decoding disagree")
    return case | {
        "prompt_logprobs": [None, *rounded(sequence_logprobs(table, prompt_ids))],
        "top5": {"ids": best.indices[0].tolist(), "logprobs": rounded(best.values[0])},
        "greedy": {
            "ids": continuation,
            "logprobs": rounded(best.values[:, 0]),
            "margins": rounded(best.values[:, 0] - best.values[:, 1]),
            "text": tokenizer.decode(continuation, skip_special_tokens=True),
        },
    }


def measure_drift(model: PreTrainedModel, cases: list[Json]) -> dict[str, float]:
    """How far `model` is from the recorded prompt logprobs, over all cases together."""
    errors = []
    for case in cases:
        ids = case["prompt_ids"]
        actual = sequence_logprobs(logprob_table(model, ids), ids)
        errors.append((actual - torch.tensor(case["prompt_logprobs"][1:])).abs())
    quantiles = torch.cat(errors).quantile(torch.tensor([0.5, 0.9, 1.0]))
    return dict(zip(("median", "p90", "max"), rounded(quantiles), strict=True))


def compact_json(value: Json) -> str:
    """Indented JSON with each list of numbers on one line."""
    text = json.dumps(value, indent=1, ensure_ascii=False)
    return re.sub(r"\[\n[-+\d\s.,enul]+\]", lambda found: "".join(found[0].split()), text) + "\n"


@torch.inference_mode()
def write_expected(source: str, origin: Json, prompts: list[Prompt], out_file: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = load_model(source, torch.float32)
    choices = NarrowestChoice()
    cases = [run_case(model, tokenizer, prompt, choices) for prompt in prompts]
    expected = origin | {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "bf16_drift": measure_drift(load_model(source, torch.bfloat16), cases),
        "cases": cases,
    }
    out_file.parent.mkdir(parents=True, exist_ok=True)
    out_file.write_text(compact_json(expected), encoding="utf-8")
    print(f"{out_file}: {len(cases)} cases, bf16 drift {expected['bf16_drift']}")
    print(f"the narrowest top-k choice is by {choices.gap:.1e}")
