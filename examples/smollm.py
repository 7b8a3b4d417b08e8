"""Answers a question with SmolLM2, and times that under minormajor, `jax.jit` and PyTorch."""

import argparse
import functools
import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import smollm_jax
from huggingface_hub import snapshot_download
from smollm_weights import ACTIVATIONS, Config, read_weights
from tokenizers import Tokenizer

import minormajor as mm

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
SIDES = ["minormajor", "jax", *(["torch"] if importlib.util.find_spec("torch") else [])]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTION = (
    "I am planning a walk of three days along a rocky coast in early spring, with two friends who have never camped. "
    "The weather may change quickly, and there are no shops on the way. What should we pack, and why?"
)


def find_model(name):
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {' and no '.join(missing)}")
    return folder


def measure_apart(*settings):
    command = [sys.executable, Path(__file__).with_name("smollm_measure.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(settings), text=True))


def report_speed(folder, dtypes, sides, prompt, count):
    """Returns the tokens, by type and side."""
    print(f"{'':16}{f'prompt of {len(prompt)}':>15}{'each token':>12}{f'{count} from cold':>15}{'peak memory':>13}")
    tokens = {dtype: {} for dtype in dtypes}
    for dtype, side in itertools.product(dtypes, sides):
        run = measure_apart(side, str(folder), dtype, prompt, count)
        tokens[dtype][side] = list(run["tokens"])
        warm = f"{run['prompt_seconds'] * 1e3:12.1f} ms{run['token_seconds'] * 1e3:9.1f} ms"
        print(f"{dtype:5}{side:11}{warm}{run['cold_seconds']:13.2f} s{run['peak_bytes'] / 1e6:10,.0f} MB", flush=True)
    return tokens


def report_text(tokenizer, dtype, answers):
    (side, first), *others = answers.items()
    print(f"\n{dtype} under {side}: {tokenizer.decode(first)!r}")
    for other, tokens in others:
        same = next((at for at, (x, y) in enumerate(zip(first, tokens)) if x != y), None)
        print(f"  {other} gives the same {'tokens' if same is None else f'first {same} tokens'}")


def report_profile(folder, dtype, prompt, count):
    config = Config.load(folder)
    next_token = mm.jax.jit(functools.partial(smollm_jax.next_token, config), donate_argnums=1)
    weights, cache = read_weights(folder, dtype, np.asarray), config.empty_cache(len(prompt) + count, dtype)
    for title, tokens in (("The prompt", prompt), ("Each further token", prompt[:1])):
        print(f"\n{title} in {dtype}\n{mm.profile(next_token, weights, cache, np.array(tokens, np.int32), 0)}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on Hugging Face, or a folder")
    parser.add_argument("--prompt", default=QUESTION)
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--dtype", choices=ACTIVATIONS, help="by default, each in turn")
    parser.add_argument("--under", choices=SIDES, help="by default, each in turn")
    parser.add_argument("--profile", action="store_true", help="only report where our time goes")
    options = parser.parse_args(arguments)
    try:
        folder = find_model(options.model)
        longest = Config.load(folder).max_position_embeddings
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model: {error}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt, count = list(tokenizer.encode(CHAT.format(options.prompt)).ids), options.tokens
    if not 2 <= count <= longest - len(prompt):
        parser.error(f"--tokens is 2 or more, and with the prompt's {len(prompt)} at most {longest}")

    dtypes = [options.dtype] if options.dtype else list(ACTIVATIONS)
    if options.profile:
        for dtype in dtypes:
            report_profile(folder, dtype, prompt, count)
        return
    tokens = report_speed(folder, dtypes, [options.under] if options.under else SIDES, prompt, count)
    for dtype, answers in tokens.items():
        report_text(tokenizer, dtype, answers)


if __name__ == "__main__":
    main()
