import json
import re

import pytest

from tests.helpers import ROOT


def run_examples(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)), names)
    return names


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stopped = run_examples("python.md")["result"]
    assert stopped.best_scores["loss"] < 0.3
    assert stopped.iteration < 1000
    assert run_examples("finetuning.md")["result"].best_scores["accuracy"] > 0.9
    own = run_examples("own-models.md")
    assert own["classified"].best_scores["far/accuracy"] > 0.9
    assert json.loads((tmp_path / "runs/gan/samples/mean-0000300.txt").read_text()) == pytest.approx([2, 2], abs=0.5)
    assert own["streamed"].iteration == 3 * 75


def test_every_link_leads_to_a_page_and_its_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/.]+\.md)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], page
