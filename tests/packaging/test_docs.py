"""The manual. A page's examples run as one script; those fenced as `py` need Paddle 3.

The README's are two scripts: the one fenced as `py` runs on ranks.
"""

import importlib.util
import re
import shlex
from pathlib import Path

import paddle
import pytest
import reference
from launcher import launch
from tensors import DATA, GPU, assert_close, floats

from paddle_moe_ops.cli import main

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: page
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md")
    for page in sorted(ROOT.glob(pattern))
}
FENCES = "python" if paddle.__version__ < "3" else "python|py"
ON_RANKS, WITH_PADDLEFORMERS = "parallelism.md", "paddleformers.md"

pytestmark = pytest.mark.skipif(not PAGES, reason="needs the manual, which is not beside the tests")
needs_paddle_3 = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3")
needs_cpu_ranks = pytest.mark.skipif(
    GPU is not None, reason="ranks would run Paddle's own kernels on the GPU"
)


def examples(page, fences=FENCES):
    return "".join(re.findall(rf"```(?:{fences})\n(.*?)```", PAGES[page].read_text(), re.DOTALL))


def run(page):
    names = {}
    exec(examples(page, "python" if page == "README.md" else FENCES), names)
    return names


def assert_finite_results(names):
    results = [value for value in names.values() if isinstance(value, paddle.Tensor)]
    assert results
    assert all(value.astype("float32").isfinite().all() for value in results)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p not in (ON_RANKS, WITH_PADDLEFORMERS)]
)
def test_examples_run(cpu, monkeypatch, page):
    monkeypatch.chdir(ROOT)
    assert_finite_results(run(page))


@needs_paddle_3
def test_the_serving_example_gives_the_product(cpu):
    names = run("serving.md")
    weight = reference.Weight(*(t.numpy() for t in vars(names["q"]).values()))
    assert_close(names["y"], floats(names["x"]) @ weight.decode().T, "bfloat16")


@needs_paddle_3
@needs_cpu_ranks
def test_the_readmes_launch_gives_the_whole_blocks_result(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    script = tmp_path / "moe.py"
    script.write_text(f"""{examples("README.md", "py")}
from tensors import assert_close, floats

assert_close(y, floats(NVFP4MoE.from_pretrained(folder, layer=1)(x.astype("float32"))), "bfloat16")
print(f"rank {{group.rank}} of {{group.nranks}} passed")
""")
    launch(script, 2, tmp_path)


@needs_paddle_3
@needs_cpu_ranks
def test_the_examples_on_two_ranks(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    script = tmp_path / "examples.py"
    script.write_text(f"""{examples(ON_RANKS)}
from tensors import assert_close, floats

whole = floats(NVFP4MoE.from_pretrained(folder, layer=1)(x.astype("float32")))
for result in (out, prefilled, decoded):
    assert_close(result, whole, "bfloat16")
assert_close(z, floats(y), "bfloat16")
print(f"rank {{group.rank}} of {{group.nranks}} passed")
""")
    launch(script, 2, tmp_path)


@needs_paddle_3
@pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs paddleformers")
def test_the_paddleformers_example(cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PF_HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    names = run(WITH_PADDLEFORMERS)
    assert names["tokens"].shape == [1, 8]
    assert names["swapped"] == ["model.layers.1.mlp", "model.layers.2.mlp"]
    assert names["logits"].shape == [1, 3, 64]


def test_the_commands_run_on_a_tiny_granite(cpu, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `quantize` would take SIGTERM
    (tmp_path / "ibm-granite").mkdir()
    Path("ibm-granite/granite-3.1-1b-a400m-instruct").symlink_to(
        DATA / "checkpoints/granitemoe_bf16"
    )
    commands = re.findall(r"(?m)^paddle-moe-ops (.*)", examples("checkpoints.md", "bash"))
    assert [main(shlex.split(command)) for command in commands] == [0, 0]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / (file or page)
        assert target.is_file()
        assert not anchor or anchor in anchors(target)
    for path in re.findall(r"\b(?:benchmarks|csrc|examples|paddle_moe_ops|tests)/[\w/.*]*\w", text):
        assert any(ROOT.glob(path)), path


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"(?m)^\| \[.*?\]\((docs/.*?)\)", PAGES["README.md"].read_text()))
    assert {ROOT / path for path in linked} == set(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"README.md", "performance.md"}))
def test_timings_stand_on_the_performance_page(page):
    assert not re.findall(r"[\d.]+ (?:µs|ms|[GT]B/s|TFLOP/s)\b", PAGES[page].read_text())
