"""What `sft` reads and what it learns."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.config.settings import TableSettings
from megatrain.data.chats.messages import read_messages
from megatrain.data.chats.template import ChatTemplate
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Row, read_table
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.sft.config import SFTSettings
from megatrain.tasks.sft.task import SFTTask
from tests import chat_styles
from tests.helpers import write_rows

PIECES = ["the", " value", "user", "assistant", " ", "\n", "\n\n", "é", "漢", "12", ".", "<", "### Reply:", "<turn>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
THOUGHTS = st.builds("<think>{}</think>{}".format, TEXTS, TEXTS)
USERS = st.fixed_dictionaries({"role": st.just("user"), "content": TEXTS}, optional={"name": st.just("ann")})
REPLIES = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXTS | THOUGHTS},
    optional={"reasoning_content": TEXTS, "weight": st.sampled_from([0, 1])},
)
CHATS = st.builds(
    lambda system, exchanges, last: [*system, *(message for pair in exchanges for message in pair), *last],
    st.lists(st.fixed_dictionaries({"role": st.just("system"), "content": TEXTS}), max_size=1),
    st.lists(st.tuples(USERS, REPLIES), min_size=1, max_size=3),
    st.lists(USERS, max_size=1),
)


@pytest.mark.parametrize("style", chat_styles.STYLES)
@settings(max_examples=150)
@given(chat=CHATS, kind=st.sampled_from(["bytes", "bpe", "pieces"]))
def test_the_tokens_and_the_mask_are_those_of_apply_chat_template(style, chat, kind):
    template = ChatTemplate.of(chat_styles.ours(kind, chat_styles.plain(style)))
    messages = read_messages(Row("a row", {"messages": chat}), "messages")
    transcript, reference = template.transcript(messages, {}), chat_styles.theirs(kind)
    tagged = chat_styles.with_generation_tags(style)
    expected = reference.apply_chat_template(chat, chat_template=tagged, return_assistant_tokens_mask=True)
    assert transcript.tokens == expected["input_ids"]
    learnt = [place for reply in transcript.replies for place in range(reply.start, reply.end)]
    assert learnt == [place for place, is_learnt in enumerate(expected["assistant_masks"]) if is_learnt]
    weights = [message.get("weight", 1) for message in chat if message["role"] == "assistant"]
    assert [reply.is_learnt for reply in transcript.replies] == weights

    if "add_generation_prompt %}{{ '' }}" not in tagged:
        prompt = reference.apply_chat_template(chat, chat_template=tagged, add_generation_prompt=True)
        assert template.prompt(messages, {}) == prompt["input_ids"]


@pytest.fixture
def read(tmp_path):
    def read_rows(*rows, tokenizer=None, length=999, needs_label=True, **flags):
        table = read_table(str(write_rows(tmp_path / "rows.jsonl", rows)))
        frame = Frame(tokenizer or ByteTokenizer(), length, None, True)
        inputs = TaskInputs(table, TableSettings(), SFTSettings(**flags), frame, print, None if needs_label else [])
        return SFTTask(inputs).read(table, needs_label)

    return read_rows


def shown(example, tokenizer=None):
    """The tokens that are read, with those that are learnt in capitals, and $ for the end of a document."""
    (sequence,) = example["sequences"]
    ids = [*sequence["tokens"], sequence["labels"][-1]]
    pieces = [(tokenizer or ByteTokenizer()).decode([int(id)]) or "$" for id in ids]
    return "".join(p.upper() if label >= 0 else p for p, label in zip(pieces, [-1, *sequence["labels"]], strict=True))


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


CONTEXT = [user("a"), reply("b"), user("c")]
ONLY_THE_LAST = "User: a\nAssistant: b$\nUser: c\nAssistant: D$"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"problem": "1+2", "result": 3}, "1+2\n3$"),
        ({"system": "s", "ask": "q", "response": "r"}, "s\nq\nR$"),
        ({"source": "a web site", "question": "q", "answer": "r"}, "q\nR$"),
        ({"source": "q", "target": "r"}, "q\nR$"),
        ({"prompt": "def f():\n", "completion": "    return x\n"}, "def f():\n    RETURN X$"),
        ({"prompt": "q", "chosen": "yes", "rejected": "no"}, "q\nYES$"),
        ({"question": "q", "response_rejected": "no", "response_chosen": "yes", "score_chosen": 9.5}, "q\nYES$"),
        ({"system": "s", "conversations": [user("a"), reply("b ")]}, "System: s\nUser: a\nAssistant: B$"),
        ({"messages": [*CONTEXT, reply("d"), user("e")]}, "User: a\nAssistant: B$\nUser: c\nAssistant: D$"),
        ({"prompt": CONTEXT, "completion": [reply("d")]}, ONLY_THE_LAST),
        ({"prompt": CONTEXT, "chosen": "d", "rejected": "e"}, ONLY_THE_LAST),
        ({"conversations": CONTEXT, "chosen": {"from": "gpt", "value": "d"}, "rejected": reply("e")}, ONLY_THE_LAST),
        ({"prompt": "a", "chosen": [*CONTEXT, reply("d")], "rejected": [*CONTEXT, reply("e")]}, ONLY_THE_LAST),
        ({"question": "q", "answer": "r", "accepted": True}, "q\nR$"),
        ({"instruction": "q", "output": "r", "text": "Task: q Answer: r"}, "q\nR$"),
        ({"prompt": CONTEXT, "response": "d"}, ONLY_THE_LAST),
        ({"messages": CONTEXT, "response": "d"}, ONLY_THE_LAST),
        ({"messages": [user("a"), reply("b")], "solution": "c", "answer": "d"}, "User: a\nAssistant: B$"),
        ({"context": CONTEXT, "chosen": reply("d"), "rejected": reply("e")}, ONLY_THE_LAST),
        ({"prompt": CONTEXT, "completion": [*CONTEXT, reply("d")]}, ONLY_THE_LAST),
        ({"prompt": CONTEXT[:2], "completion": [user("c"), reply("d")]}, ONLY_THE_LAST),
        (
            {"prompt": "a", "completion": [{"role": "system", "content": "s"}, reply("b")]},
            "System: s\nUser: a\nAssistant: B$",
        ),
        (
            {"prompt": "a", "chosen": [{"role": "developer", "content": "s"}, user("a"), reply("b")]},
            "Developer: s\nUser: a\nAssistant: B$",
        ),
        ({"instruction": "a", "input": "b", "chosen": [reply("c")]}, "User: a\nb\nAssistant: C$"),
        *(
            ({"messages": [user("a"), reply("b", **mark), user("c"), reply("d")]}, ONLY_THE_LAST)
            for mark in [{"weight": 0}, {"Weight": "0"}, {"train": False}, {"loss_scale": 0}, {"masked": True}]
        ),
    ],
)
def test_what_is_given_and_what_is_learnt(read, row, expected):
    assert [shown(example) for example in read(row)] == [expected]


@pytest.mark.parametrize(
    ("mark", "good", "bad"),
    [
        ("label", True, False),
        ("label", "TRUE", "False"),
        ("label", "chosen", "rejected"),
        ("kto_tag", 1, 0),
        ("weight", 1.0, 0),
        ("chosen", True, False),
        ("accepted", "yes", "no"),
        ("rejected", False, True),
    ],
)
def test_a_row_that_is_marked_bad_is_left_out_and_counted(read, mark, good, bad):
    rows = read({"prompt": "q", "completion": "no", mark: bad}, {"prompt": "q", "completion": "yes", mark: good})
    assert [shown(example) for example in rows] == ["q\nYES$"]
    assert "1 left out as marked not to be learnt" in rows.facts


def test_only_the_good_replies_of_a_real_file_are_learnt(shared, read):
    chats = json.loads((shared / "sft/kto_mix_messages.json").read_text())
    good = [chat["messages"][-1]["content"].strip() for chat in chats if chat["label"]]
    assert [example["response"] for example in read(*chats, length=2**16)] == good
    assert len(good) == 150


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "not known; did you mean assistant"),
        (
            {"messages": [user("a"), {"from": "function_call", "value": "{}"}, reply("b")]},
            "a tool call names no function",
        ),
        ({"messages": [user("a"), reply("b", weight=0.5)]}, "weight is 0.5"),
        ({"messages": [user("a"), reply("b", weight=0)]}, "every row is left out"),
        ({"prompt": "q", "completion": "r", "label": 1}, "could hold classes, or mark the rows"),
        ({"prompt": "q", "completion": "r", "label": "bad"}, "could hold classes, or mark the rows"),
        ({"messages": [user("a"), reply("b", mask=True)]}, "mask could mean either"),
        ({"question": "q", "passage": "r is it", "answer": "r"}, "passage may or may not belong in the prompt"),
        ({"problem": "q", "solution": "r", "answer": "s"}, "answer, solution could be the response"),
        ({"prompt": "q", "good": "r", "bad": "s"}, "good, bad could be the response; choose with --label-column"),
        ({"topic": "t", "ask": "q", "response": "r"}, "topic, ask could be the prompt; choose with --text-columns"),
        ({"prompt": "q", "rejected": "r"}, "no column response"),
    ],
)
def test_what_is_doubtful_is_refused(read, row, message):
    with pytest.raises(InputError, match=message):
        read(row)


MARKED_BY_ROLE = "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("stops", "expected"), [((), "<user>a<assistant>B<user>c<assistant>D$"), (("<user>",), "<user>a<assistant>B<USER>")]
)
def test_a_template_with_no_end_of_turn_gets_no_token_between_turns(read, stops, expected):
    tokenizer = chat_styles.ours("bytes", MARKED_BY_ROLE, stops)
    (example,) = read({"messages": [*CONTEXT, reply("d")]}, tokenizer=tokenizer)
    assert shown(example, tokenizer).startswith(expected)


@pytest.mark.parametrize("ending", ["{{ eos_token }}", "<turn>assistant"])
def test_an_end_of_turn_that_is_no_stop_token_is_learnt(read, ending):
    turns = "{% for m in messages %}{{ '<turn>' + m.role + m.content + '<over>' }}{% endfor %}"
    tokenizer = chat_styles.ours("bytes", turns + ending)
    (example,) = read({"messages": [*CONTEXT, reply("d")]}, tokenizer=tokenizer)
    assert shown(example, tokenizer) == "<turn>usera<over><turn>assistantB<OVER><turn>userc<over><turn>assistantD<OVER>"


@pytest.mark.parametrize("style", [style for style in chat_styles.STYLES if "thought" in style])
def test_text_scores_leave_out_what_the_template_writes_before_an_answer(read, style):
    tokenizer = chat_styles.ours("bytes", chat_styles.plain(style))
    rows = [{"messages": [user("a"), reply("yes", **more)]} for more in [{}, {"reasoning_content": "hm"}]]
    assert [example["response"] for example in read(*rows, tokenizer=tokenizer)] == ["yes", "yes"]


def test_the_template_gets_the_rows_tools_and_must_show_every_message(read):
    tokenizer = chat_styles.ours("bytes", "{{ tools[0].name }}{{ mood }}" + MARKED_BY_ROLE)
    row = {"messages": [user("a"), reply("b")], "tools": '[{"name": "add"}]', "chat_template_kwargs": {"mood": "!"}}
    assert shown(read(row, tokenizer=tokenizer)[0], tokenizer) == "add!<user>a<assistant>B$"
    tokenizer = chat_styles.ours("bytes", MARKED_BY_ROLE.replace("messages", "messages if m.role != 'system'"))
    with pytest.raises(InputError, match=r"line 1: .* leaves out message 1, of the role system"):
        read({"system": "s", "messages": [user("a"), reply("b")]}, tokenizer=tokenizer)


@pytest.mark.parametrize(("strips", "expected"), [(False, "<user> a<assistant>B\n$"), (True, "<user>a<assistant>B$")])
def test_space_around_a_message_stays_unless_it_is_to_be_stripped(read, strips, expected):
    tokenizer = chat_styles.ours("bytes", MARKED_BY_ROLE)
    (example,) = read({"messages": [user(" a"), reply("b\n")]}, tokenizer=tokenizer, strip_messages=strips)
    assert shown(example, tokenizer) == expected


def test_a_chat_that_ends_with_a_question_is_a_prompt_to_answer(read):
    (example,) = read({"messages": CONTEXT}, needs_label=False)
    assert ByteTokenizer().decode(example["prompt"]) == "User: a\nAssistant: b\nUser: c\nAssistant:"
    assert example["response"] is None
    with pytest.raises(InputError, match="line 2: this chat ends with a question"):
        read({"messages": CONTEXT[:2]}, {"messages": CONTEXT}, needs_label=False)


@pytest.mark.parametrize("prompt", ["q", "<bos>q"])
def test_a_plain_row_has_one_start_token(read, prompt):
    tokenizer = chat_styles.ours("bytes")
    assert shown(read({"prompt": prompt, "response": "r"}, tokenizer=tokenizer)[0], tokenizer) == "<bos>q\nR$"


def test_a_few_long_rows_are_left_out_and_many_are_refused(read):
    short, long = {"prompt": "q", "response": "r"}, {"prompt": "q" * 30, "response": "r"}
    rows = read(*[short] * 38, long, long, length=16)
    assert ({shown(example) for example in rows}, len(rows)) == ({"q\nR$"}, 38)
    assert "2 left out as longer than 16 tokens" in rows.facts
    with pytest.raises(InputError, match=r"line 38: 3 of the file's 40 rows .* the longest has 33; .* --seq-length"):
        read(*[short] * 37, long, long, long, length=16)


@given(st.text("ab", min_size=1, max_size=30), st.text("cd", max_size=30), st.integers(4, 40))
def test_on_request_a_long_row_is_cut_and_keeps_some_of_both_parts(read, prompt, response, length):
    rows = read({"question": prompt, "answer": response}, length=length, cut_long_rows=True)
    text, whole = shown(rows[0]), f"{prompt}\n{response.upper()}$"
    assert text in whole and len(text) == min(length, len(whole)) and "\n" in text[1:-1]
    assert any("1 row cut" in fact for fact in rows.facts) == (len(whole) > length)
