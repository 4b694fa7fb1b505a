"""Chats with the server, and compares its answers with transformers' on the decoded weights.

    python check.py QUANTIZED_FOLDER [--fp8]

The server computes in bfloat16 and the reference in float32. So the reference is fed the server's
tokens, and a near tie, of tokens or of experts, spoils one comparison and not all that follow. The
server passes if its median error is at most twice that of transformers' own bfloat16. With
--fp8, that bfloat16 model also rounds its attention's weights, inputs and KV cache to FP8.
"""

import json
import re
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from make_model import E2M1, read_tensors, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Count from one to ten.",
    "Write a haiku about rain.",
    "Sum this up: " + "The quick brown fox jumps over the lazy dog. " * 8,
]


def post(**request):
    url, kind = "http://127.0.0.1:8000/v1/chat/completions", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(url, json.dumps(request).encode(), kind), timeout=900)


def ask(question, **options):
    messages = [{"role": "user", "content": question}]
    return post(messages=messages, temperature=0, top_p=0, max_tokens=48, **options)


def answer(question):
    reply = json.load(ask(question, logprobs=True, top_logprobs=1, return_token_ids=True))
    return reply["choices"][0]


def stream(question):
    events = [json.loads(line[6:]) for line in ask(question, stream=True) if b"{" in line]
    return "".join(event["choices"][0]["delta"]["content"] or "" for event in events)


def from_nvfp4(packed, scales):
    """Inputs are on axis 1, of a matrix `[out, in]` and of a stack `[experts, in, out]`."""
    codes = torch.stack([packed & 15, packed >> 4], 2).flatten(1, 2).int()
    return torch.cat([E2M1, -E2M1])[codes] * scales.repeat_interleave(16, 1)


def write_decoded(folder, decoded):
    tensors = read_tensors(folder)
    for name in [name.removesuffix("_scale_2") for name in tensors if name.endswith("_scale_2")]:
        scales = tensors.pop(name + "_scale").float() * tensors.pop(name + "_scale_2")
        codes = name.removesuffix("_weight")  # a stack's have no suffix
        tensors[codes] = from_nvfp4(tensors[codes], scales)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(name + "_blocks"), tensors.pop(name + "_scales")
        tensors[name] = convert_moe_packed_tensors(*parts)
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (decoded / "config.json").write_text(json.dumps(config))
    save_file(tensors, decoded / "model.safetensors", {"format": "pt"})


def through_fp8(x, rows=1):
    """With a scale for each block of `rows` x 128."""
    blocks = x.float().reshape(-1, rows, x.shape[-1] // 128, 128)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view_as(x).to(x.dtype)


def round_attention_to_fp8(model):
    """Keys are rounded before RoPE, not after it: the size of the error is the same."""
    for name, layer in model.named_modules():
        if re.search(r"self_attn\.\w_proj$", name):
            layer.weight.copy_(through_fp8(layer.weight, 128))
            layer.register_forward_pre_hook(lambda _, inputs: through_fp8(*inputs))
        if name.endswith(("k_norm", "v_proj")):
            layer.register_forward_hook(lambda _, __, output: through_fp8(output))


@torch.no_grad()
def score(decoded, dtype, choices, fp8=False):
    """For each token of the answers: the greedy token in its place, and its own log-probability."""
    model = transformers.AutoModelForCausalLM.from_pretrained(decoded, dtype=dtype)
    if fp8:
        round_attention_to_fp8(model)
    rows = []
    for choice in choices:
        prompt, tokens = choice["message"]["prompt_token_ids"], tokens_of(choice)
        rows.append(model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1])
    scores = torch.cat(rows).float().log_softmax(-1)
    tokens = [token for choice in choices for token in tokens_of(choice)]
    return scores.argmax(-1), scores[range(len(tokens)), tokens]


def tokens_of(choice):
    """Without the end token, which FastDeploy also puts last where max_tokens cuts it short."""
    return choice["message"]["completion_token_ids"][:-1]


def has_the_right_prompts(folder, choices):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    expected = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [choice["message"]["prompt_token_ids"] for choice in choices] == expected


def main(folder, fp8):
    choices = [answer(QUESTIONS[0])]
    streams = stream(QUESTIONS[0]) == choices[0]["message"]["content"]
    with ThreadPoolExecutor() as pool:
        choices += pool.map(answer, QUESTIONS[1:])
    for question, choice in zip(QUESTIONS, choices, strict=True):
        print(f"{question[:30]:30} {choice['message']['content'][:200]!a}")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as decoded:
        write_decoded(folder, Path(decoded))
        exact = score(decoded, torch.float32, choices)
        rounded = score(decoded, torch.bfloat16, choices, fp8)
    served = (
        torch.tensor([token for choice in choices for token in tokens_of(choice)]),
        torch.tensor([t["logprob"] for c in choices for t in c["logprobs"]["content"][:-1]]),
    )
    medians = []
    for name, (tokens, scores) in {"server": served, "transformers in bfloat16": rounded}.items():
        errors = (scores - exact[1]).abs()
        medians.append(errors.median())
        print(
            f"{name}: {(tokens == exact[0]).sum()} of {len(tokens)} greedy tokens are float32's; "
            f"log-probabilities are off by {errors.median():.4f} (median), {errors.max():.3f} (max)"
        )
    faults = {
        "the streamed answer differs": not streams,
        "the prompts' tokens differ": not has_the_right_prompts(folder, choices),
        "the log-probabilities differ": not medians[0] <= 2 * medians[1],
    }
    return "; ".join(fault for fault, is_found in faults.items() if is_found) or None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--fp8" in sys.argv[2:]))
