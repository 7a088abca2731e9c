import re
from pathlib import Path


def test_the_worked_examples_run(tmp_path, monkeypatch):
    """They hold their own assertions."""
    page = (Path(__file__).parents[3] / "docs/traces.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)

    exec("\n".join(examples), {})
    assert len(examples) == 3
    assert (tmp_path / "server.trace").exists()
