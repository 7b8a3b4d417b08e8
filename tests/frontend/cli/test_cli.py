"""The command line, in this process; and twice as a real program."""

import contextlib
import io
import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hlo_text import entry

import minormajor as mm
from minormajor.frontend.cli import main

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SUBTRACT = entry(
    "x = f32[2,3] parameter(0)", "y = f32[2,3] parameter(1)", "dead = f32[2,3] abs(x)", "z = f32[2,3] subtract(x, y)"
)
COPY = entry("x = f32[64,32]{1,0} parameter(0)", "y = f32[64,32]{0,1} copy(x)")
STABLEHLO = """// a comment
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %y = stablehlo.negate %x : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}"""


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, checks its exit status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert found == status and "Traceback" not in err and "\x1b" not in out + err, err
        return err if status == 2 else out

    return call


def test_opt_is_a_filter(cli):
    assert cli("opt --passes=", SUBTRACT) == str(mm.parse(SUBTRACT))
    assert cli("opt", "\ufeff" + SUBTRACT) == str(mm.optimize(mm.parse(SUBTRACT)))
    assert "abs(" not in cli("opt - --passes fold,dce", SUBTRACT)
    assert cli("opt --passes fold --passes dce", SUBTRACT) == cli("opt --passes fold,dce", SUBTRACT)


def test_opt_saves_and_dumps(cli, tmp_path):
    assert cli("opt -o out.hlo --dump-to dumps", SUBTRACT) == ""
    assert "mm_format" in (tmp_path / "out.hlo").read_text()
    assert [mm.load(path) for path in (tmp_path / "dumps").iterdir()]


def test_stablehlo_goes_in_and_out(cli):
    assert "negate(" in cli("opt", STABLEHLO)
    assert "subtract(" in cli("opt", cli("opt --stablehlo", SUBTRACT))


def test_run_takes_files_in_order_or_by_name(cli, tmp_path):
    (tmp_path / "m.hlo").write_text(SUBTRACT)
    np.save("x.npy", np.asfortranarray(3 * X).astype(">f4"))
    np.save("y.npy", X)
    np.savez("ordered.npz", 3 * X, X)
    np.savez_compressed("named.npz", y=X, x=3 * X)
    for files in ("x.npy --backend interpreter y.npy", "ordered.npz", "named.npz"):
        cli(f"run m.hlo {files} -o out.npy")
        assert (np.load("out.npy") == 2 * X).all()
    assert cli("run m.hlo named.npz") == f"f32[2,3]\n{2 * X}\n"


def test_random_arguments_follow_the_seed(cli):
    shape = "(f32[<=4], (s2[3], pred[]), c64[], token[])"
    text = entry(f"x = {shape} parameter(0)")
    assert cli("run", text) == cli("run --seed 0", text) != cli("run --seed 1", text)


@pytest.mark.parametrize("name", ["bf16", "f8e4m3fn", "f8e5m2", "s4"])
def test_narrow_types_survive_the_trip(cli, name):
    text = entry(f"x = {name}[2,3] parameter(0)", f"y = {name}[2,3] negate(x)")
    x = X.astype(mm.Shape(name).dtype)
    np.save("x.npy", x if name in ("bf16", "f8e5m2") else x.view([(name, "V1")]))
    cli("run - x.npy -o y.npz", text)
    cli("run - y.npz -o z.npy", text)
    assert np.load("z.npy").view(x.dtype).tobytes() == x.tobytes()
    assert json.loads(cli("run - z.npy --json", text))["results"] == [
        {"shape": f"{name}[2,3]", "values": (-X).tolist()}
    ]


def test_one_narrow_type_is_not_taken_for_another(cli):
    cli("run -o x.npy", entry("x = f8e5m2[2] parameter(0)"))
    assert "f8e5m2" in cli("run - x.npy", entry("x = f8e4m3fn[2] parameter(0)"), status=2)
    np.save("x.npy", np.ones(2, ml_dtypes.bfloat16))
    assert cli("run - x.npy", entry("x = f16[2] parameter(0)"), status=2)
    for saved, wanted in (("f8e4m3fn", "f8e5m2"), ("f8e5m2", "f8e4m3fn"), ("f8e4m3fnuz", "f8e4m3fn"), ("u4", "s4")):
        np.save("x.npy", np.ones(2, mm.Shape(saved).dtype))
        assert wanted in cli("run - x.npy", entry(f"x = {wanted}[2] parameter(0)"), status=2)


def test_json_is_strict(cli):
    report = json.loads(cli("run --json", entry("x = c64[2] constant({(nan, 1), (-inf, 0)})")))
    assert report["results"][0]["values"] == [["nan", 1], ["-inf", 0]]


def test_explain(cli, tmp_path):
    assert cli("explain --draw graph.dot", COPY).strip()
    assert json.loads(cli("explain --json", COPY))["bytes_copied"] == 64 * 32 * 4
    assert "digraph" in cli("explain --dot", COPY) and "digraph" in (tmp_path / "graph.dot").read_text()


def test_compare_exits_with_1_on_a_difference(cli):
    assert json.loads(cli("compare --json --ulps 0", SUBTRACT))["ok"] is True
    flushed = entry("x = f32[] parameter(0)", "y = f32[] multiply(x, x)")  # XLA flushes the subnormal result
    np.save("tiny.npy", np.float32(1e-20))
    assert "multiply" in cli("compare - tiny.npy --ulps 0", flushed, status=1)


def test_diagnose_exits_with_1_and_saves_the_fix(cli):
    assert json.loads(cli("diagnose --json", SUBTRACT))["ok"] is True
    squared = entry("x = f16[] parameter(0)", "y = f16[] multiply(x, x)", "z = f16[] sqrt(y)")
    np.save("large.npy", np.float16(300))
    assert "Overflow: multiply" in cli("diagnose - large.npy -o fixed.hlo", squared, status=1)
    assert "300" in cli("run fixed.hlo large.npy")


def test_ops(cli):
    assert "transpose(x; dimensions: list(int))\n" in cli("ops")
    assert "layouts:" in cli("ops dot")
    assert [op["name"] for op in json.loads(cli("ops --json"))] == sorted(mm.ops)


@pytest.mark.parametrize(
    ("line", "stdin", "cause"),
    [
        ("", "", "COMMAND"),
        ("opt", "", "no ENTRY"),
        ("opt", entry("x = f32[] negate(y)"), "<stdin>:3:20"),
        ("opt", "module { oops }", "<stdin>:1:10"),
        ("opt missing.hlo", "", "missing.hlo"),
        ("opt x.npy", "", "cannot read"),
        ("opt --passes nonsense", SUBTRACT, "nonsense"),
        ("opt -o nowhere/out.hlo", SUBTRACT, "cannot write"),
        ("run --backend nonsense", SUBTRACT, "nonsense"),
        ("run --seed -1", SUBTRACT, "whole number"),
        ("run - x.npy", SUBTRACT, "takes 2 arrays"),
        ("run - x.npy", COPY, "f32[2,3]"),
        ("run - pickled.npy", COPY, "no plain NumPy array"),
        ("run - cut.npy", COPY, "no plain NumPy array"),
        ("run - cut.npz", COPY, "no valid .npz"),
        ("run", entry("x = f32[?] parameter(0)"), "no random argument"),
        ("run", entry("x = f32[1000000,1000000000] parameter(0)"), "too large"),
        ("run", entry("t = token[] after-all()", "x = (f32[], token[]) infeed(t)"), "infeed"),
        ("run -o out.npy", entry("x = (f32[], f32[]) parameter(0)"), "write a .npz"),
        ("ops nonsense", "", "nonsense"),
    ],
)
def test_bad_input_exits_with_2(cli, tmp_path, line, stdin, cause):
    np.save("x.npy", X)
    np.save("pickled.npy", np.array([{}]))
    np.savez("cut.npz", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    os.truncate("cut.npz", 100)
    before = set(tmp_path.iterdir())
    message = cli(line, stdin, status=2)
    assert cause in message and __file__ not in message and set(tmp_path.iterdir()) == before


def test_as_a_program(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "minormajor", "opt", "missing.hlo"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "minormajor: error: cannot read 'missing.hlo': No such file or directory\n"


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="this system has no terminals to lend")
def test_a_terminal_gets_colour_and_progress(tmp_path):
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "minormajor", "explain"]
    (tmp_path / "m.hlo").write_text(COPY)
    with subprocess.Popen([*command, "m.hlo"], stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # how Linux ends a terminal
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0 and b"reading" in shown and b"\x1b[" in shown.rpartition(b"reading")[2]


MINE = """
import minormajor as mm

mm.register_op("LoadedTwice", inputs=["x: float"], outputs=["y: float"], shape=lambda x: x, kernel=lambda x: 2 * x)
blocks = mm.Target("mine", tiles=lambda shape: [(4, 4)])


@mm.graph_pass
def twice(graph):
    graph.replace(graph.root, mm.ops["LoadedTwice"](graph.root))


@mm.graph_pass
def broken(graph):
    return graph.nodes[99]
"""


def test_a_file_brings_ops_passes_and_targets(cli, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)

    def run(line, stdin):
        command = [sys.executable, "-m", "minormajor", *line.split(), "--load", "mine.py"]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout

    text = run("opt --passes twice,default --target mine", COPY)
    assert "LoadedTwice" in text and "T(4,4)" in text
    np.save("x.npy", x := np.ones((64, 32), np.float32))
    assert json.loads(run("run - x.npy --json", text))["results"][0]["values"] == (2 * x).tolist()


def test_a_mistake_in_a_loaded_file_names_its_line(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(MINE.replace("mm.register_op", "# "))
    (tmp_path / "bad.py").write_text("\n1 / 0")
    (tmp_path / "cut.py").write_text("def f(")
    message = cli("opt --load mine.py --passes broken", COPY, status=2)
    assert "'broken'" in message and "IndexError" in message and "mine.py:15" in message
    assert "twice, broken" in cli("opt --load mine.py --passes thrice", COPY, status=2)
    assert "bad.py:2" in cli("opt --load bad.py", COPY, status=2)
    assert "cut.py" in cli("opt --load cut.py", COPY, status=2)
    assert "absent.py" in cli("ops --load absent.py", status=2)


WRONG_RULE = """
import minormajor as mm

@mm.rewrite("subtract")
def backwards(node):
    a, b = node.operands
    return -(b + -a)
"""


def test_check_finds_a_wrong_pass_and_saves_the_smallest_module(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(WRONG_RULE)
    assert cli("check -o small.hlo", SUBTRACT).startswith("No difference") and not (tmp_path / "small.hlo").exists()
    line = "check --load mine.py --passes backwards,default"
    assert "The rule backwards changes a result" in cli(f"{line} -o small.hlo", SUBTRACT, status=1)
    assert mm.load("small.hlo").result_shape.size == 1
    assert json.loads(cli(f"{line} small.hlo --json", status=1))["rule"] == "backwards"
    assert cli(f"{line} --ulps 1", SUBTRACT).startswith("No difference")  # only the sign of a zero differs


def test_check_compares_two_files(cli, tmp_path):
    (tmp_path / "a.hlo").write_text(SUBTRACT)
    (tmp_path / "b.hlo").write_text(SUBTRACT.replace("subtract(x, y)", "subtract(y, x)"))
    assert cli("check a.hlo a.hlo").startswith("No difference")
    assert cli("check a.hlo b.hlo", status=1).startswith("The modules differ")
    assert "only one" in cli("check a.hlo b.hlo --passes dce", status=2)


def test_run_fills_an_elided_constant_and_says_so(cli, capsys, tmp_path):
    text = entry("x = f32[4] parameter(0)", "w = f32[4] constant({...})", "y = f32[4] subtract(x, w)")
    first, again, other = (json.loads(cli(f"run --json --seed {n}", text))["results"][0]["values"] for n in (0, 0, 5))
    assert first == again != other and all(first)
    (tmp_path / "m.hlo").write_text(text)
    assert main(["run", "m.hlo"]) == 0 and "filled 1 constant" in capsys.readouterr().err
    assert "{...}" in cli("opt m.hlo")
