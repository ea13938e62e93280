"""Chat templates and tokenizers in the styles of several model families."""

import copy
from functools import cache
from pydoc_data.topics import topics

import tokenizers as hf
import torch
import transformers

from megatrain.data.tokenizers.kinds import HuggingFaceTokenizer

MARKS = ["<bos>", "<eos>", "<turn>", "<over>", "<think>", "</think>", "<user>", "<assistant>"]


def _template(each_reply, each_other, cue, start="", end=""):
    """The two that are written for each message use `m`. LEARN( and )LEARN mark what the model should learn."""
    loop = f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{each_reply}{{% else %}}{each_other}{{% endif %}}"
    ending = f"{{% if add_generation_prompt %}}{{{{ '{cue}' }}}}{{% else %}}{end}{{% endif %}}"
    return f"{start}{loop}{{% endfor %}}{ending}"


_TURN = "{{ '<turn>' + m.role + '\\n' + m.content + '<over>\\n' }}"
_THOUGHT = (
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}"
)
STYLES = {
    "turns with a default system message": _template(
        "{{ '<turn>assistant\\n' }}LEARN({{ m.content + '<over>' }})LEARN{{ '\\n' }}",
        _TURN,
        "<turn>assistant\\n",
        start="{% if messages[0].role != 'system' %}{{ '<turn>system\\nBe kind.<over>\\n' }}{% endif %}",
    ),
    "trimmed, after a start token": _template(
        "{{ '<turn>model<turn>\\n\\n' }}LEARN({{ m.content | trim + '<over>' }})LEARN",
        "{{ '<turn>' + (m.name or m.role) + '<turn>\\n\\n' + m.content | trim + '<over>' }}",
        "<turn>model<turn>\\n\\n",
        start="{{ bos_token }}",
    ),
    "brackets, with no generation prompt": _template(
        "LEARN({{ ' ' + m.content.strip() + ' ' + eos_token }})LEARN",
        "{{ bos_token + '[ASK] ' + m.content.strip() + ' [/ASK]' }}",
        "",
    ),
    "a thought in the last reply only": _template(
        _THOUGHT + "{{ '<turn>assistant\\n' }}LEARN({% if loop.last %}"
        "{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ parts[-1].lstrip('\\n') + '<over>' }})LEARN{{ '\\n' }}",
        _TURN,
        "<turn>assistant\\n",
    ),
    "a thought in every reply, begun by the prompt": _template(
        _THOUGHT + "{{ '<assistant><think>' }}LEARN({{ thought + '</think>' + parts[-1] + eos_token }})LEARN",
        "{{ '<user>' + m.content }}",
        "<assistant><think>",
    ),
    "an end of the whole chat": _template(
        "{{ '<assistant>\\n' }}LEARN({{ m.content + '<over>' }})LEARN{{ '\\n' }}",
        "{{ '<user>\\n' + m.content + '<over>\\n' }}",
        "<assistant>\\n",
        end="{{ eos_token }}",
    ),
    "plain headings": _template(
        "{{ '### Reply: ' }}LEARN({{ m.content + eos_token }})LEARN{{ '\\n\\n' }}",
        "{{ '### ' + m.role | capitalize + ': ' + m.content + '\\n\\n' }}",
        "### Reply: ",
    ),
}


_REASONED = "{% if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}"
TOOL_STYLES = {
    # As Qwen writes them: calls in tags after the content, and results gathered in a user's turn.
    "tagged calls": (
        "{% if tools %}{{ '<turn>system\\n<tools>' }}{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"
        "{{ '\\n</tools><over>\\n' }}{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ '<turn>assistant\\n' }}LEARN(" + _REASONED + "{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{{ '\\n' if m.content or not loop.first }}{{ '<tool_call>\\n{\"name\": \"' + call.function.name }}"
        "{{ '\", \"arguments\": ' + call.function.arguments | tojson + '}\\n</tool_call>' }}{% endfor %}"
        "{{ '<over>' }})LEARN{{ '\\n' }}{% elif m.role == 'tool' %}"
        "{{ '<turn>user' if loop.previtem.role != 'tool' }}"
        "{{ '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}"
        "{{ '<over>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
        "{% else %}{{ '<turn>' + m.role + '\\n' + m.content + '<over>\\n' }}{% endif %}{% endfor %}"
        "{{ '<turn>assistant\\n' if add_generation_prompt }}"
    ),
    # As Mistral does: no generation prompt, no content beside calls, and the tools before the first question.
    "a list of calls": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}LEARN({% if m.tool_calls %}"
        "{{ '[CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson }}"
        "{% else %}{{ ' ' + m.content | trim }}{% endif %}{{ eos_token }})LEARN"
        "{% elif m.role == 'tool' %}{{ '[RESULT] ' + m.content | tojson + '[/RESULT]' }}"
        "{% else %}{{ '[TOOLS] ' + tools | tojson + '[/TOOLS]' if tools and loop.first }}"
        "{{ '[ASK] ' + m.content + '[/ASK]' }}{% endif %}{% endfor %}"
    ),
    # As gpt-oss does: the header names the function, a call has an end of its own, and its result repeats the name.
    "channels": (
        "{% set last = namespace(name='') %}{% for tool in tools or [] %}{{ '<turn>developer ' + tool.function.name }}"
        "{{ '<over>' }}{% endfor %}{% for m in messages %}{% if m.role == 'assistant' %}{{ '<turn>assistant' }}LEARN("
        "{% if m.tool_calls %}{% set last.name = m.tool_calls[-1].function.name %}{% for call in m.tool_calls %}"
        "{{ ' to=functions.' + call.function.name + '<assistant>' + call.function.arguments | tojson }}{% endfor %}"
        "{{ eos_token }}{% else %}{{ '<assistant>' + m.content + '<over>' }}{% endif %})LEARN"
        "{% elif m.role == 'tool' %}{{ '<turn>functions.' + last.name + ' to=assistant<user>' + m.content + '<over>' }}"
        "{% else %}{{ '<turn>' + m.role + '<user>' + m.content + '<over>' }}{% endif %}{% endfor %}"
        "{{ '<turn>assistant' if add_generation_prompt }}"
    ),
}


def plain(style):
    return (STYLES | TOOL_STYLES)[style].replace("LEARN(", "").replace(")LEARN", "")


def with_generation_tags(style):
    """For `transformers`, which then gives the mask of what is to be learnt."""
    return (STYLES | TOOL_STYLES)[style].replace("LEARN(", "{% generation %}").replace(")LEARN", "{% endgeneration %}")


@cache
def theirs(kind, adds_bos=True):
    """`kind` is bytes, byte-level BPE as GPT-2's, or pieces with a mark for the space as SentencePiece's."""
    prose = [*list(topics.values())[:8], " \n\n\n  \n" * 99]
    if kind == "pieces":
        backend = hf.Tokenizer(hf.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = hf.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = hf.decoders.Metaspace(prepend_scheme="first")
        trainer = hf.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    else:
        backend = hf.Tokenizer(hf.models.BPE())
        backend.pre_tokenizer = hf.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = hf.decoders.ByteLevel()
        alphabet = hf.pre_tokenizers.ByteLevel.alphabet()
        size = 256 if kind == "bytes" else 500
        trainer = hf.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(prose, trainer)
    backend.add_special_tokens(MARKS)
    if adds_bos:
        start = [("<bos>", backend.token_to_id("<bos>"))]
        backend.post_processor = hf.processors.TemplateProcessing("<bos> $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


@cache
def ours(kind, template=None, stops=()):
    source = theirs(kind)
    details = {"bos_token": "<bos>", "chat_template": template}
    return HuggingFaceTokenizer(
        source.backend_tokenizer, source.eos_token_id, details, source.convert_tokens_to_ids(list(stops))
    )


def saved_model(folder, kind="llama", style="turns with a default system message", seed=0, **changes):
    """A tiny model of `transformers` with a chat template. Its weights are large, so that one token moves the loss."""
    tokenizer = copy.deepcopy(theirs("bpe"))
    tokenizer.chat_template = plain(style)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 21, "num_key_value_heads": 2, "head_dim": 4}
    sizes |= {"vocab_size": len(tokenizer), "initializer_range": 0.3, "pad_token_id": None}
    sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer
