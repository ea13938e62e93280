import re

from tests.helpers import ROOT


def test_the_python_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names)
    assert names["result"].best_scores["loss"] < 0.3
    assert names["result"].iteration < 1000
