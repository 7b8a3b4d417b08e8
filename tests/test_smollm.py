"""The language model's example, on small random weights."""

import functools
import json

import numpy as np
import pytest
import smollm
import smollm_jax
from safetensors.numpy import save_file
from smollm_measure import measure
from smollm_weights import Config, read_weights
from tokenizers import Tokenizer, models, pre_tokenizers

import minormajor as mm

CONFIG = Config(2, 4, 2, hidden_size=64, max_position_embeddings=40, rms_norm_eps=1e-5, rope_theta=100)
WORDS, PROMPT = 40, [3, 1, 4]


@pytest.fixture(autouse=True)
def unverified(monkeypatch):
    """To verify each pass would double the time, and other tests do that."""
    monkeypatch.delenv("MINORMAJOR_VERIFY")


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    layer = {"input_layernorm": [64], "post_attention_layernorm": [64], "mlp.down_proj": [64, 96]}
    layer |= {f"self_attn.{name}_proj": [rows, 64] for name, rows in zip("qkvo", (64, 32, 32, 64))}
    layer |= {f"mlp.{name}_proj": [96, 64] for name in ("gate", "up")}
    sizes = {f"layers.{at}.{name}": dims for at in range(2) for name, dims in layer.items()}
    sizes |= {"embed_tokens": [WORDS, 64], "norm": [64]}
    return {name: rng.standard_normal(dims, np.float32) / (1 if "norm" in name else 6) for name, dims in sizes.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("smollm")
    save_file({f"model.{name}.weight": x for name, x in weights.items()}, folder / "model.safetensors")
    settings = CONFIG._asdict() | {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def plain_logits(weights, tokens):
    """After the last token: in f64 NumPy, head by head and with no cache."""
    turns = np.exp(1j * np.outer(np.arange(len(tokens)), 100 ** -(np.arange(8) / 8)))

    def normalize(x, name):
        return x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-5) * weights[name]

    def attend(q, k, v):
        q, k = ((x[:, :8] + 1j * x[:, 8:]) * turns for x in (q, k))
        shares = np.tril(np.exp((q @ k.conj().T).real / 4))
        return shares / shares.sum(1, keepdims=True) @ v

    x = weights["embed_tokens"][tokens].astype(np.float64)
    for layer in ("layers.0", "layers.1"):
        y = normalize(x, f"{layer}.input_layernorm")
        q, k, v = (np.hsplit(y @ weights[f"{layer}.self_attn.{s}_proj"].T, n) for s, n in zip("qkv", (4, 2, 2)))
        heads = [attend(q[head], k[head // 2], v[head // 2]) for head in range(4)]
        x = x + np.hstack(heads) @ weights[f"{layer}.self_attn.o_proj"].T
        y = normalize(x, f"{layer}.post_attention_layernorm")
        gate, up = (y @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ weights[f"{layer}.mlp.down_proj"].T
    return normalize(x, "norm")[-1] @ weights["embed_tokens"].T


@pytest.mark.parametrize(
    "side", [smollm.SIDES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in smollm.SIDES[1:])]
)
def test_generating_with_a_cache_gives_the_tokens_of_the_plain_model(folder, weights, side):
    text = list(PROMPT)
    for _ in range(12):
        text.append(plain_logits(weights, text).argmax())
    assert len(set(text[3:])) > 3
    run = measure if side == "minormajor" else smollm.measure_apart
    assert list(run(side, str(folder), "f32", PROMPT, 12)["tokens"]) == text[3:]


@pytest.mark.parametrize(("dtype", "least", "most"), [("f32", 0, 1e-5), ("bf16", 1e-3, 0.05), ("int8", 1e-3, 0.05)])
def test_each_type_costs_the_accuracy_that_its_bits_allow(folder, weights, dtype, least, most):
    tokens = np.arange(8, dtype=np.int32)
    exact = plain_logits(weights, tokens)
    next_logits = mm.jax.jit(functools.partial(smollm_jax.next_logits, CONFIG))
    logits, _ = next_logits(read_weights(folder, dtype, np.asarray), CONFIG.empty_cache(9, dtype), tokens, 0)
    assert least <= np.linalg.norm(np.asarray(logits, np.float64) - exact) / np.linalg.norm(exact) < most


@pytest.mark.slow
def test_the_command_times_and_profiles_a_folder(folder, capsys, monkeypatch):
    monkeypatch.setattr(smollm, "measure_apart", measure)
    monkeypatch.setattr(smollm, "SIDES", smollm.SIDES[:2])
    arguments = ["--model", str(folder), "--prompt", "w3 w1 w4", "--tokens", "5", "--dtype", "int8"]
    smollm.main(arguments)
    smollm.main([*arguments, "--profile"])
    text = capsys.readouterr().out
    assert "int8 minormajor" in text and "int8 jax" in text and "jax gives the same tokens" in text
    assert "Each further token in int8\nOne call: " in text and "smollm_jax.py:" in text


@pytest.mark.parametrize(("arguments", "cause"), [(["--tokens", "39"], "at most 40"), (["--model", "."], "no config")])
def test_the_command_refuses_what_it_cannot_do(folder, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        smollm.main(["--model", str(folder), "--prompt", "w3 w1 w4", *arguments])
    assert cause in capsys.readouterr().err


def test_a_model_of_another_kind_is_refused(folder, tmp_path):
    settings = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"hidden_act": "gelu", "mlp_bias": True}))
    with pytest.raises(ValueError, match="see hidden_act, mlp_bias in"):
        Config.load(tmp_path)
