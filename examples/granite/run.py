"""Quantize Granite-MoE to NVFP4, ask it a question, and measure what the quantization cost."""

import argparse
import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from jinja2.sandbox import SandboxedEnvironment
from model import Granite, PlainMoE, QuantizedMoE
from tokenizers import Tokenizer

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.nn import NVFP4MoE

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROSE = Path(__file__).with_name("prose.txt")
PROMPT = "Why does the sea have tides? Answer in three sentences."
# The template's own system message has today's date, which would change the answer daily.
SYSTEM = "You are Granite, developed by IBM. You are a helpful AI assistant."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--model", default=MODEL, help="the unquantized model's folder or hub id (%(default)s)")
    option("--quantized", type=Path, help="keep the NVFP4 checkpoint here, or reuse the one here")
    option("--method", choices=("nearest", "search"), default="nearest", help="of quantizing")
    option("--precision", choices=("w4a16", "w4a8"), default="w4a16", help="of the experts")
    option("--prompt", default=PROMPT, help="what to ask (%(default)s)")
    option("--max-new-tokens", type=int, default=128, help="of the answer (%(default)s)")
    option("--text", type=Path, default=PROSE, help="a UTF-8 file to measure perplexity on")
    option("--tokens", type=int, default=1024, help="how many of its tokens to use (%(default)s)")
    option("--device", help="such as cpu or gpu:0 (the GPU if it is usable)")
    return parser.parse_args()


def choose_device(precision: str) -> str:
    """Paddle's default device if both its kernels and this package's run there, or else the CPU."""
    device = paddle.get_device()
    try:
        x = paddle.ones([1, 16])
        NVFP4MoE(16, 16, num_experts=1, top_k=1, precision=precision)(x.astype("bfloat16"))
        if x.sum().item() != 16:
            raise RuntimeError("Paddle's own kernels give wrong results")
    except (OSError, RuntimeError, ValueError) as error:
        print(f"{device} is not usable: {error}", file=sys.stderr)
        return "cpu"
    return device


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = Tokenizer.from_file(str(checkpoint.folder.path("tokenizer.json")))
    # From tokenizers 1.0 on, it must be compiled before use.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def chat_prompt(checkpoint: Checkpoint, question: str) -> str:
    template = checkpoint.folder.read_json("tokenizer_config.json")["chat_template"]
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return jinja.from_string(template).render(messages=messages, add_generation_prompt=True)


def print_answer(model: Granite, tokenizer: Any, prompt: str, max_new_tokens: int) -> None:
    start = time.perf_counter()
    answer, printed = [], 0
    for token in model.generate(tokenizer.encode(prompt).ids, max_new_tokens):
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\ufffd")  # a token may end inside a character
        print(text[printed:], end="", flush=True)
        printed = len(text)
    print(f"\n({len(answer)} tokens in {time.perf_counter() - start:.1f} s)")


def print_perplexity(label: str, model: Granite, ids: list[int]) -> None:
    start = time.perf_counter()
    perplexity = model.perplexity(ids)
    print(f"  {label:<14}{perplexity:8.3f}   ({time.perf_counter() - start:.1f} s)")


def main(args: argparse.Namespace) -> None:
    original = Checkpoint(args.model)
    tokenizer = load_tokenizer(original)
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids[: max(args.tokens, 0)]
    if len(ids) < 2:
        sys.exit(
            f"error: perplexity needs 2 tokens or more, but --text and --tokens give {len(ids)}"
        )
    paddle.set_device(args.device or choose_device(args.precision))
    print(f"Running on {paddle.get_device()}, with Paddle {paddle.__version__}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.quantized or Path(scratch, "nvfp4")
        if not (folder / "config.json").exists():
            print(f"Quantizing {args.model} to {folder}")
            quantize_checkpoint(args.model, folder, progress=True, method=args.method)
        model = Granite(str(folder), partial(QuantizedMoE, precision=args.precision))

    print(f"\n> {args.prompt}")
    print_answer(model, tokenizer, chat_prompt(original, args.prompt), args.max_new_tokens)

    print(f"\nPerplexity on {len(ids)} tokens of {args.text.name}")
    print_perplexity("NVFP4 experts", model, ids)
    del model  # makes room for the baseline
    print_perplexity("unquantized", Granite(args.model, PlainMoE), ids)


if __name__ == "__main__":
    logging.root.setLevel(logging.WARNING)  # Paddle sets INFO, which prints every hub request
    try:
        main(parse_arguments())
    except (CheckpointError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
