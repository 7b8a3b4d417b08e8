"""Generates text with GPT-2 under `mm.jit` and `jax.jit`, and reports on speed, memory, accuracy and layouts."""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from gpt2_model import DTYPES, GPT2, Config, narrowed, read_weights, weight_sizes
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from tokenizers import Tokenizer

import minormajor as mm

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def find_model(name):
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {' and no '.join(missing)}")
    return folder


def measure_apart(*settings):
    command = [sys.executable, Path(__file__).with_name("gpt2_measure.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(settings), text=True))


def report_layouts(model, sizes, prompt, count):
    """Returns the names of the weights that are worth storing column-major."""
    weights = {name: mm.Shape(np.float32, dims) for name, dims in sizes.items()}
    cache = model.config.empty_cache(len(prompt) + count, "f32")
    for title, length in (("The prompt", len(prompt)), ("Each further token", 1)):
        report = mm.explain(mm.trace(model.next_token, weights, cache, np.zeros(length, np.int32), np.int32(0)))
        copies = f"{len(report.copies)} copies, of {report.bytes_copied:,} bytes"
        print(f"{title} has {copies}, and {len(report.hints)} hints")
        for advice in (*(copy.fixes[0] for copy in report.copies[:1] if copy.fixes), *report.hints[:1]):
            print(f"  first: {advice.action}")
    return [sorted(weights)[hint.argument] for hint in report.hints]


def report_speed(folder, dtypes, prompt, count, hinted):
    """Returns the tokens, by type and side."""
    sides = {"jax": ("jax", []), "minormajor": ("minormajor", [])}
    if hinted:
        sides["  with hints"] = "minormajor", hinted
    print(f"\n{'':17}{'first token':>13}{f'all {count} tokens':>16}{'tokens a second':>17}{'peak memory':>13}")
    tokens = {}
    for dtype, (side, (library, by_columns)) in itertools.product(dtypes, sides.items()):
        run = measure_apart(library, by_columns, str(folder), dtype, prompt, count)
        tokens[dtype, side] = run["tokens"]
        times = f"{run['first_seconds'] * 1e3:10,.0f} ms{run['all_seconds']:14.2f} s{run['tokens_per_second']:17.1f}"
        print(f"{dtype:5}{side:12}{times}{run['peak_bytes'] / 1e6:10,.0f} MB", flush=True)
    return tokens


def report_text(tokenizer, dtypes, prompt, tokens):
    for dtype in dtypes:
        ours, theirs = tokens[dtype, "minormajor"], tokens[dtype, "jax"]
        same = next((at for at, (x, y) in enumerate(zip(ours, theirs)) if x != y), None)
        verdict = "the same tokens as JAX" if same is None else f"the same first {same} tokens as JAX"
        print(f"\n{dtype}, {verdict}: {tokenizer.decode(prompt + ours)!r}")


def scorer(model, dtype):
    """The logits after each token, from f32 weights.

    They are narrowed inside, so that the f64 run that `compare` measures against leaves out that rounding too.
    """

    def logits(weights, tokens):
        weights = dict(narrowed(model.xp, weights.items(), dtype))
        x, _ = model.hidden(weights, model.config.empty_cache(len(tokens), dtype), tokens, 0)
        return model.logits(weights, x)

    return logits


def report_accuracy(model, weights, dtypes, text):
    tokens = np.array(text, np.int32)
    likeliest = {dtype: mm.jit(scorer(model, dtype))(weights, tokens).argmax(-1) for dtype in {"f32", *dtypes}}
    for dtype in dtypes:
        same = np.sum(likeliest[dtype] == likeliest["f32"])
        print(f"\nThe logits in {dtype} pick the same token as in f32 at {same} of {len(text)} positions.")
        print(mm.compare(scorer(model, dtype), weights, tokens), flush=True)


def report_profile(model, weights, dtypes, prompt, count):
    """Where the time of one further token goes."""
    next_token = mm.jit(model.next_token, donate_argnums=1)
    for dtype in dtypes:
        stored = dict(narrowed(np, ((name, x.copy()) for name, x in weights.items()), dtype))
        cache = model.config.empty_cache(len(prompt) + count, dtype)
        report = mm.profile(next_token, stored, cache, np.array(prompt[-1:], np.int32), np.int32(len(prompt) - 1))
        print(f"\nEach further token in {dtype}\n{report}", flush=True)


def report_diagnosis(model, weights, dtypes, prompt):
    for dtype in dtypes:
        print(f"\nThe logits in {dtype}")
        print(mm.diagnose(scorer(model, dtype), weights, np.array(prompt, np.int32), tolerance=0.01), flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--prompt", default="In the morning, the old fisherman walked down to the")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--dtype", choices=DTYPES, help="by default, each in turn")
    parser.add_argument("--profile", action="store_true", help="only report where the time of a token goes")
    parser.add_argument("--diagnose", action="store_true", help="only run mm.diagnose, on the prompt's logits")
    options = parser.parse_args(arguments)
    try:
        folder = find_model(options.model)
        config, sizes = Config.load(folder), weight_sizes(folder)
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(f"cannot load the model: {error}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt, count = list(tokenizer.encode(options.prompt).ids), options.tokens
    if not prompt:
        parser.error("the prompt is empty")
    if not 2 <= count <= config.n_positions - len(prompt):
        parser.error(f"--tokens is 2 or more, and with the prompt's {len(prompt)} at most {config.n_positions}")

    model, dtypes = GPT2(mm.numpy, mm.lax, config), [options.dtype] if options.dtype else list(DTYPES)
    if options.profile:
        return report_profile(model, dict(read_weights(folder)), dtypes, prompt, count)
    if options.diagnose:
        return report_diagnosis(model, dict(read_weights(folder)), dtypes, prompt)
    hinted = report_layouts(model, sizes, prompt, count)
    tokens = report_speed(folder, dtypes, prompt, count, hinted)
    report_text(tokenizer, dtypes, prompt, tokens)
    # The weights are read only now, since a new process starts with its parent's peak memory.
    report_accuracy(model, dict(read_weights(folder)), dtypes, prompt + tokens[dtypes[0], "minormajor"])


if __name__ == "__main__":
    main()
