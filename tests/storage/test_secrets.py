"""No secret in a URL is printed or stored. No driver has the scheme used here, so nothing is contacted."""

import json
import logging
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import megatrain
from megatrain.commands import preprocess
from megatrain.commands.main import main
from megatrain.errors import InputError, redacted
from megatrain.monitor.run_logger import RunLogger

URL = "nosuch://name:hunter2@bucket/corpus.txt"
URLS = [
    URL,
    f"simplecache::{URL}",
    f"zip://a.txt::{URL}",
    f"web={URL}",
    "nosuch://name:hunter2=x/y@z@bucket/a",
    "nosuch://name:hunter2 more@bucket/a",
    "nosuch://bucket/a?X-Amz-Signature=hunter2&b=1",
]


@given(st.text("ab/:@?=%#&+'", max_size=6), st.text("ab/=%#&+", max_size=6))
def test_any_password_or_query_is_hidden_also_in_a_path(password, query):
    for url in (
        f"s3://id:SEC{password}RET@bucket/a",
        f"https://host/a?SEC{query}RET",
        f"s3://b/a?sig=SEC{query}RET",
        "https://SECRET@host/a",
    ):
        for shown in (url, str(Path(url)), repr(url)):
            text = redacted(f"could not use {shown}: no")
            assert "SEC" not in text
            assert "RET" not in text
            assert text.endswith(": no")


@pytest.mark.parametrize(
    "text", ["hf://datasets/a/b@main#c:train", "s3://b/part-?.txt", "s3://b/lr=1/x", "abfs://box@account/a", "a@b:/c"]
)
def test_other_urls_stay(text):
    assert redacted(text) == text


@pytest.mark.parametrize("url", URLS)
def test_no_place_on_a_command_line_shows_it(url, capsys, tmp_path):
    start = ["preprocess", "--output-prefix", str(tmp_path / "out"), "--input"]
    for words in (
        [*start, url],
        [*start, "a", "--append-eod", url],
        [*start, "a", f"--append-eod={url}"],
        [*start, "a", "--workers", url],
        [*start, "a", "--json-key", url],
        ["logs", url],
        ["recipe", url],
        [url],
    ):
        assert main(words) == 2
        assert "hunter2" not in "".join(capsys.readouterr()), words


def test_python_and_a_deepspeed_config_refuse_it_too(corpus, tmp_path):
    (config := tmp_path / "ds.json").write_text(json.dumps({"csv_monitor": {"enabled": True, "job_name": URL}}))
    for keywords in ({"save": Path(URL)}, {"save": f"cache::{URL}"}, {"lr": URL}, {"deepspeed_config": config}):
        with pytest.raises(InputError) as caught:
            megatrain.pretrain(data_path=corpus, **keywords)
        assert "hunter2" not in str(caught.value)


def test_a_librarys_message_a_traceback_and_the_log_hide_it(capsys, tmp_path, monkeypatch):
    def failing(choices):
        logging.lastResort.handle(logging.makeLogRecord({"msg": f"retrying {URL}"}))
        raise RuntimeError(URL)

    monkeypatch.setattr(preprocess, "run", failing)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(RuntimeError) as caught:
        main(["preprocess", "--input", "a", "--output-prefix", "b"])
    sys.excepthook(caught.type, caught.value, caught.tb)
    logger = RunLogger(True)
    logger.open(tmp_path, None, 0)
    logger.say(URL)
    logger.close()
    written = "".join(capsys.readouterr()) + (tmp_path / "train.log").read_text()
    assert (written.count("***@bucket"), written.count("hunter2")) == (4, 0)
