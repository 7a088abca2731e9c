import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "count"), [("verdicts", 3), ("noise", 2)])
def test_the_worked_examples_run(name, count, tmp_path, monkeypatch):
    """They hold their own assertions."""
    page = (Path(__file__).parents[3] / f"docs/{name}.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)

    exec("\n".join(examples), {})
    assert len(examples) == count
