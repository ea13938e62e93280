import re

from tests.helpers import ROOT


def test_the_python_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names)
    assert names["result"].best_scores["loss"] < 0.3
    assert names["result"].iteration < 1000


def test_every_link_leads_to_a_page_and_its_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/.]+\.md)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], page
