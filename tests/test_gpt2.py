"""The GPT-2 example on small random weights, and the promise that it rests on: weights are not copied."""

import json
import tracemalloc

import gpt2
import numpy as np
import pytest
from gpt2_measure import measure
from gpt2_model import DTYPES, GPT2, Config, generate, narrowed, read_weights, weight_sizes
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import minormajor as mm
from minormajor.frontend.jit import auto
from minormajor.frontend.reports.explain import advice
from minormajor.ir.values.memory import ALLOCATOR

CONFIG = Config(n_layer=2, n_head=2, n_embd=16, n_positions=24, layer_norm_epsilon=1e-5)
MODEL, WORDS, PROMPT = GPT2(mm.numpy, mm.lax, CONFIG), 40, [3, 1, 4]


def random_weights(config, words):
    width, rng = config.n_embd, np.random.default_rng(0)
    sizes = {"wte.weight": (words, width), "wpe.weight": (config.n_positions, width)}
    layers = {"ln_1": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1], "ln_2": [1], "mlp.c_fc": [1, 4]}
    layers = {
        f"h.{at}.{name}": x for at in range(config.n_layer) for name, x in (layers | {"mlp.c_proj": [4, 1]}).items()
    }
    for name, multiples in (layers | {"ln_f": [1]}).items():
        sizes[f"{name}.weight"], sizes[f"{name}.bias"] = [width * x for x in multiples], [width * multiples[-1]]
    return {name: rng.standard_normal(dims, np.float32) / (10 if "bias" in name else 2) for name, dims in sizes.items()}


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """To verify each pass would double the time, and other tests do that."""
    monkeypatch.delenv("MINORMAJOR_VERIFY")


@pytest.fixture(scope="module")
def weights():
    return random_weights(CONFIG, WORDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("gpt2")
    stored = weights | {"h.0.attn.bias": np.ones((1, 1, 24, 24), np.float32)}
    save_file({f"transformer.{name}": x for name, x in stored.items()}, folder / "model.safetensors")
    settings = CONFIG._asdict() | {"model_type": "gpt2", "activation_function": "gelu_new"}
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def plain_logits(weights, tokens):
    """GPT-2 in f64 NumPy, head by head and with no cache."""

    def affine(name, x, product=np.matmul):
        return product(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def normalize(name, x):
        return affine(name, (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5), np.multiply)

    def attend(q, k, v):
        shares = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
        return shares / shares.sum(1, keepdims=True) @ v

    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{at}" for at in range(CONFIG.n_layer)):
        parts = np.hsplit(affine(f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", x)), 3 * CONFIG.n_head)
        heads = [attend(*parts[head :: CONFIG.n_head]) for head in range(CONFIG.n_head)]
        x = x + affine(f"{layer}.attn.c_proj", np.hstack(heads))
        y = affine(f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", x))
        x = x + affine(f"{layer}.mlp.c_proj", y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2)
    return normalize("ln_f", x) @ weights["wte.weight"].T


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_generating_with_a_cache_gives_the_tokens_of_the_plain_model(weights, backend):
    text = list(PROMPT)
    for _ in range(12):
        text.append(plain_logits(weights, text)[-1].argmax())
    assert len(set(text[3:])) > 3
    next_token = mm.jit(MODEL.next_token, backend, donate_argnums=1)
    assert list(generate(next_token, weights, CONFIG.empty_cache(15, "f32"), PROMPT, 12)) == text[3:]


@pytest.mark.parametrize(("dtype", "least", "most"), [("f32", 0, 1e-5), ("bf16", 1e-3, 0.05), ("f8", 0.01, 0.25)])
def test_each_type_costs_the_accuracy_that_its_bits_allow(weights, dtype, least, most):
    tokens = np.arange(8, dtype=np.int32)
    exact = plain_logits(weights, tokens)
    error = mm.jit(gpt2.scorer(MODEL, dtype))(weights, tokens) - exact
    assert least <= np.linalg.norm(error) / np.linalg.norm(exact) < most


def test_a_folder_gives_its_weights_and_no_masks(folder, weights):
    assert Config.load(folder) == CONFIG
    np.testing.assert_equal(dict(read_weights(folder)), weights)


def test_the_hinted_layouts_give_the_same_tokens(folder, weights, monkeypatch):
    monkeypatch.setattr(advice, "_STREAMED_FROM", 0)
    hinted = gpt2.report_layouts(MODEL, weight_sizes(folder), [3], 4)
    assert sorted(hinted) == sorted(name for name, x in weights.items() if x.ndim == 2 and name.startswith("h."))
    plain, by_columns = (measure("minormajor", names, folder, "f32", [3], 4)["tokens"] for names in ([], hinted))
    assert plain == by_columns


def test_the_command_reports_on_a_folder(folder, capsys, monkeypatch):
    apart = gpt2.measure_apart  # JAX is measured here, to save importing it once more
    monkeypatch.setattr(gpt2, "measure_apart", lambda side, *rest: (measure if side == "jax" else apart)(side, *rest))
    gpt2.main(["--model", str(folder), "--prompt", "w3 w1 w4", "--tokens", "12", "--dtype", "f32"])
    text = capsys.readouterr().out
    assert "f32  minormajor" in text and "f32  jax" in text and "f32, the same tokens as JAX: 'w3 w1 w4 w" in text
    assert "agrees with eager JAX and jax.jit" in text
    assert "Each further token has 0 copies" in text and "pass `cache[0][0]` in the layout {2,0,1}" in text


def test_diagnose_blames_the_cast_to_f8(folder, capsys):
    gpt2.main(["--model", str(folder), "--prompt", "w3 w1 w4", "--tokens", "2", "--dtype", "f8", "--diagnose"])
    assert "Fix: keep 1 line in f32" in capsys.readouterr().out


def test_the_command_profiles_a_token(folder, capsys):
    gpt2.main(["--model", str(folder), "--prompt", "w3 w1 w4", "--tokens", "2", "--dtype", "f32", "--profile"])
    text = capsys.readouterr().out
    assert "Each further token in f32\nOne call: " in text and "gpt2_model.py:" in text and "jax" not in text.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--tokens", "22"], "at most 24"), (["--prompt", ""], "empty"), (["--model", "."], "no config.json")],
)
def test_the_command_refuses_what_it_cannot_do(folder, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        gpt2.main(["--model", str(folder), "--prompt", "w3 w1 w4", *arguments])
    assert cause in capsys.readouterr().err


def most_memory(run):
    """The most bytes that `run` holds at once. It cannot hide them in the blocks that our allocator keeps spare."""
    ALLOCATOR.usage()
    ALLOCATOR._spare.clear()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("dtype", "closed_over", "order"),
    [("f32", True, "C"), ("bf16", False, "C"), ("f8", True, "F")],
)
def test_weights_are_copied_only_to_capture_them_and_not_on_the_move_to_native(monkeypatch, dtype, closed_over, order):
    monkeypatch.setattr(auto, "COMPILE_COST", 1)
    monkeypatch.setattr(auto, "COMPILE_COST_PER_OP", 0)
    config = CONFIG._replace(n_layer=1, n_embd=256)
    model, cache = GPT2(mm.numpy, mm.lax, config), config.empty_cache(3, dtype)
    weights = dict(narrowed(np, random_weights(config, 1).items(), dtype))
    # Far larger than all that compiling needs. Pages that are only read take up no memory.
    table = weights["wte.weight"] = np.zeros(((1 << 25) // weights["wte.weight"].nbytes, 256), DTYPES[dtype][0], order)
    next_token = mm.jit(lambda passed, *rest: model.next_token(passed or weights, *rest), donate_argnums=1)
    tokens = generate(next_token, None if closed_over else weights, cache, [0], 3)
    copies = 1 if closed_over else 0
    assert most_memory(lambda: list(tokens)) < table.nbytes * (copies + 0.5)
    assert [x.compiled.build.backend.name for x in next_token._dispatcher.specializations.values()] == ["native"]
    assert all(array.astype(np.float32).any(axis=(0, 2)).all() for array in cache[0])  # it was written in place
