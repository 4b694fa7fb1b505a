import re
from pathlib import Path

import paddle
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: code
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    if (code := "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(cpu, monkeypatch, page):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(EXAMPLES[page], names)
    results = [value for value in names.values() if isinstance(value, paddle.Tensor)]
    assert results
    assert all(value.astype("float32").isfinite().all() for value in results)
