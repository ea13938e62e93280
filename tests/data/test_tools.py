"""Tools, their calls and their results in the chats of `sft`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.settings import TableSettings
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Row, Table, read_table
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.sft.config import SFTSettings
from megatrain.tasks.sft.task import SFTTask
from tests import chat_styles
from tests.chat_styles import TOOL_STYLES
from tests.helpers import command, finetune, write_rows

WORDS = st.lists(st.sampled_from(["the", " value", "add", " ", "\n", "é", "12", '"', "}"]), max_size=4).map("".join)
FUNCTIONS = st.fixed_dictionaries(
    {"name": st.sampled_from(["add", "get_value"]), "arguments": st.dictionaries(st.sampled_from("ab"), WORDS)}
)
CALLS = st.lists(st.fixed_dictionaries({"type": st.just("function"), "function": FUNCTIONS}), min_size=1, max_size=2)
CALLING = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": WORDS, "tool_calls": CALLS}, optional={"reasoning_content": WORDS}
)
RESULT, USER, REPLY = (
    st.fixed_dictionaries({"role": st.just(role), "content": WORDS.map("a{}".format)})
    for role in ("tool", "user", "assistant")
)
ROUNDS = st.builds(lambda calling, results: [calling, *results], CALLING, st.lists(RESULT, max_size=2))
CHATS = st.builds(
    lambda user, rounds, last: [user, *(message for each in rounds for message in each), last],
    USER,
    st.lists(ROUNDS, min_size=1, max_size=2),
    REPLY | CALLING,
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
QUESTION = {"role": "user", "content": "a"}


def read(table, style="tagged calls"):
    if isinstance(table, dict):
        table = Table("rows.jsonl", list(table), True, [Row("rows.jsonl, line 1", table)])
    tokenizer = chat_styles.ours("bpe", chat_styles.plain(style) if style else None)
    inputs = TaskInputs(table, TableSettings(), SFTSettings(), Frame(tokenizer, 2**15, None, "rows"), print)
    sequences = [example["sequences"][0] for example in SFTTask(inputs).read(table, True)]
    return [([*each["tokens"], each["labels"][-1]], [False, *(each["labels"] >= 0)]) for each in sequences]


def expected(chat, tools, style):
    template = chat_styles.with_generation_tags(style)
    found = chat_styles.theirs("bpe").apply_chat_template(
        chat, tools=tools, chat_template=template, return_assistant_tokens_mask=True
    )
    mask = list(map(bool, found["assistant_masks"]))
    end = len(mask) - mask[::-1].index(True)  # nothing is read after the last token that is learnt
    return found["input_ids"][:end], mask[:end]


@pytest.mark.parametrize("style", TOOL_STYLES)
@given(chat=CHATS)
def test_the_tokens_and_the_mask_are_those_of_apply_chat_template(style, chat):
    assert read({"messages": chat, "tools": TOOLS}, style) == [expected(chat, TOOLS, style)]


@pytest.mark.parametrize("style", TOOL_STYLES)
@pytest.mark.slow
def test_so_are_those_of_every_row_of_a_real_file(shared, style):
    def message(turn):
        if turn["from"] != "function_call":
            role = {"human": "user", "gpt": "assistant", "observation": "tool"}[turn["from"]]
            return {"role": role, "content": turn["value"]}
        call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    file = shared / "sft/glaive_tool_calls.json"
    rows = json.loads(file.read_text())
    for row, ours in zip(rows, read(read_table(str(file)), style), strict=True):
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
        assert ours == expected(list(map(message, row["conversations"])), tools or None, style)
    assert len(rows) == 300


def test_each_spelling_of_a_call_gives_the_same_tokens():
    add = {"name": "add", "arguments": {"a": 1}}
    as_text = add | {"arguments": '{"a":1}'}
    spellings = [
        ({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": add}]}, "tool"),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": as_text}]}, "tool"),
        ({"role": "assistant", "function_call": as_text}, "function"),
        ({"role": "assistant", "tool_calls": json.dumps([{"name": "add", "parameters": {"a": 1}}])}, "ipython"),
        ({"from": "function_call", "value": json.dumps(add)}, "observation"),
    ]
    results = ['{"sum": 1}', {"sum": 1}, [{"type": "text", "text": '{"sum": 1}'}]] * 2
    first, *others = (
        read({"messages": [QUESTION, call, {"role": role, "content": result}, {"role": "assistant", "content": "b"}]})
        for (call, role), result in zip(spellings, results, strict=False)
    )
    assert others == [first] * 4
    thought = {"from": "function_call", "value": f"<think>\nhm\n</think>\n{json.dumps(add)}"}
    assert read({"messages": [QUESTION, thought]}) == read(
        {"messages": [QUESTION, spellings[0][0] | {"reasoning_content": "hm"}]}
    )


@pytest.mark.parametrize(
    ("call", "style", "message"),
    [
        ('{"name": "add", "arguments": {', "channels", "a tool call is not valid JSON"),
        ('{"name": "add", "arguments": "{a: 1}"}', "channels", "call of add is not valid JSON"),
        ('{"name": "add", "arguments": [1]}', "channels", "arguments of a call of add have no names"),
        ('{"arguments": {}}', "channels", "names no function"),
        ("[]", "channels", "calls no tool"),
        ('{"name": "add"}', "plain headings", "leaves out the tool calls of message 2; .* --chat-template"),
        ('{"name": "add"}', None, "calls a tool, and the tokenizer has no chat template"),
    ],
)
def test_a_call_that_can_not_be_learnt_is_named(call, style, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{message}"):
        read({"messages": [QUESTION, {"from": "function_call", "value": call}]}, style)


def test_a_template_from_a_file_is_trained_with_and_samples_shows_what_is_learnt(tmp_path, capsys):
    chat_styles.saved_model(tmp_path / "model")
    (tmp_path / "tools.jinja").write_text(chat_styles.plain("channels"))
    turns = [("human", "a"), ("function_call", '{"name": "add"}'), ("observation", "1"), ("gpt", "b")]
    rows = write_rows(tmp_path / "rows.jsonl", [{"conversations": [{"from": a, "value": b} for a, b in turns]}])
    run = {"task": "sft", "train_data": rows, "save": tmp_path / "run", "chat_template": tmp_path / "tools.jinja"}
    finetune(load_pretrained=tmp_path / "model", **run)
    (tmp_path / "tools.jinja").unlink()
    ((spans,),) = (each["sequences"] for each in command("samples", tmp_path / "run", iteration=1)["samples"])
    learnt = [" to=functions.add<assistant>{}<eos>", "<assistant>b<over>"]
    assert [span["text"] for span in spans if span["learnt"]] == learnt
    assert main(["samples", str(tmp_path / "run"), "--iteration", "1"]) == 0
    assert f"<user>1<over><turn>assistant[[{learnt[1]}]]" in capsys.readouterr().out
