import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import megatrain
from megatrain.convert.loading import open_weights
from megatrain.distributed.ranks import Ranks
from tests.helpers import ROOT, command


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


@pytest.mark.slow
def test_the_page_from_a_text_file_ends_with_a_chat_model(shared, tmp_path):
    shutil.copy(shared / "tinyshakespeare/input.txt", tmp_path)
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    printed = ""
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/from-scratch.md").read_text(), re.DOTALL):
        if kind == "sh":
            printed = subprocess.check_output(["sh", "-ec", text], cwd=tmp_path, env=variables, text=True)
        else:
            (tmp_path / text.split()[1]).write_text(text)
    ours = command("generate", "--chat", load=tmp_path / "runs/dpo", temperature=0, prompt="Who goes there?")
    assert printed.strip() == f"{ours['completion'].strip()}<|im_end|>" != "<|im_end|>"

    chat = [{"role": "user", "content": "Tush, \u00e9!\n  And"}, {"role": "assistant", "content": "Ay"}]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat-model").apply_chat_template(chat)["input_ids"]
    assert ids == open_weights(str(tmp_path / "runs/dpo"), "", Ranks())[0].tokenizer().apply_chat_template(chat)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "chat-model")(torch.tensor([ids])).logits
    torch.testing.assert_close(
        theirs, megatrain.load_model(tmp_path / "runs/dpo")(torch.tensor([ids])), atol=1e-4, rtol=0
    )
