"""Turns other trainers' flags into megatrain's."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatrain.config.compat.other_trainers import WITHOUT_EFFECT, OtherTrainersSettings
from megatrain.config.keywords import agree
from megatrain.config.options import Choice, Choices, build
from megatrain.errors import InputError, suggestion

Meaning = Callable[[str, str, Any], None]  # says that a flag of theirs gives a setting of ours this value

_SPLIT_STEMS = {"train_data": ["train"], "valid_data": ["dev", "val", "valid", "validation"], "test_data": ["test"]}
LENGTHS = [(f"{each}_iters", f"{each}_samples", f"{each}_tokens") for each in ("train", "lr_decay", "lr_warmup")]
_LLAMA3_ROPE_SCALING = 8.0
_NEEDS_A_MODEL = "--tokenizer-model FILE, or --tokenizer-model-type NAME"
_TOKENIZERS = {
    **dict.fromkeys(["GPTSentencePieceTokenizer", "SentencePieceTokenizer", "Llama2Tokenizer"], _NEEDS_A_MODEL),
    **dict.fromkeys(["ChineseSPTokenizer", "HFTokenizer", "HuggingFaceTokenizer"], _NEEDS_A_MODEL),
    **dict.fromkeys(["BertWordPieceTokenizer", "BertWordPieceLowerCase", "BertWordPieceCase"], _NEEDS_A_MODEL),
    "GPT2BPETokenizer": "--vocab-file and --merge-file, or --tokenizer-model-type gpt2",
    "CharacterLevelTokenizer": "",
    "NullTokenizer": "--vocab-size",
}


def translated(given: Choices, by_epochs: bool) -> tuple[Choices, list[str]]:
    """The choices in megatrain's terms, and the origins of those that have no effect."""
    theirs, idle = build(OtherTrainersSettings, given), set(WITHOUT_EFFECT)
    if by_epochs:
        idle.add("eval_iters")
    choices = {name: choice for name, choice in given.items() if name not in idle}
    if not theirs.group_query_attention:
        idle.add("num_query_groups")

    def mean(flag: str, name: str, value: Any) -> None:
        agree(choices, name, Choice(value, given[flag].origin))

    _translate_folders(theirs, choices, mean, overwrites="overwrite" in given)
    _translate_data(theirs, choices, mean, by_epochs)
    _translate_model(theirs, choices, mean)
    _check_cloze(theirs, choices)
    return choices, [choice.origin for name, choice in given.items() if name in idle]


def _translate_folders(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning, overwrites: bool) -> None:
    is_one_folder = {"load", "save"} <= choices.keys() and Path(choices["load"].value) == Path(choices["save"].value)
    if theirs.finetune and is_one_folder:
        raise InputError("--finetune would resume the run in --load, since --save is the same folder; save to another")
    if theirs.finetune and "load" in choices:
        mean("finetune", "load_pretrained", choices.pop("load").value)
    if not theirs.load_lr_scheduler:
        mean("load_lr_scheduler", "reset_lr_schedule", True)
    if theirs.experiment_name and "save" in choices:
        for name in ["save", "load"] if is_one_folder else ["save"]:
            choices[name] = Choice(str(Path(choices[name].value, theirs.experiment_name)), choices[name].origin)
    if overwrites and "save" in choices and Path(choices["save"].value, "latest").expanduser().exists():
        raise InputError(f"--overwrite never deletes a run; remove {choices['save'].value}, or the flag to resume it")


def _translate_data(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning, by_epochs: bool) -> None:
    if "train_data" in choices and not by_epochs:
        mean("train_data", "data_path", (choices.pop("train_data").value,))
    if theirs.train_data_path:
        mean("train_data_path", "data_path", theirs.train_data_path)
        mean("train_data_path", "split", "1,0,0")
    if theirs.valid_data_path:
        without_weights = tuple(word for word in theirs.valid_data_path if not word.replace(".", "").isdecimal())
        mean("valid_data_path", "valid_data", without_weights)
    if theirs.data_dir:
        for name, file in _files_in(theirs.data_dir).items():
            choices.setdefault(name, Choice((file,) if name == "valid_data" else file, choices["data_dir"].origin))
    if theirs.tokenizer_model_type:
        mean("tokenizer_model_type", "tokenizer", theirs.tokenizer_model_type)
    if theirs.tokenizer_type:
        _settle_tokenizer(choices["tokenizer_type"], choices)


def _translate_model(theirs: OtherTrainersSettings, choices: Choices, mean: Meaning) -> None:
    if not theirs.pipeline_parallel:
        mean("pipeline_parallel", "pipeline_model_parallel_size", 1)
    if theirs.use_distributed_optimizer:
        mean("use_distributed_optimizer", "zero_stage", 1)
    if theirs.recompute_activations:
        mean("recompute_activations", "recompute_granularity", "selective")
    if theirs.position_embedding_type:
        mean("position_embedding_type", "use_rotary_position_embeddings", theirs.position_embedding_type == "rope")
    if theirs.use_rope_scaling and "rope_scaling_factor" not in choices:
        mean("use_rope_scaling", "rope_scaling_factor", _LLAMA3_ROPE_SCALING)
    if theirs.group_query_attention and ("num_query_groups" in choices or "num_key_value_heads" not in choices):
        mean("group_query_attention", "num_key_value_heads", theirs.num_query_groups)


def refuse_other_meanings(asked: Choices, earlier: Mapping[str, Any]) -> None:
    """Refuse flags that would do something else in Megatron, unless the `earlier` run or model has settled them."""
    theirs, factor = build(OtherTrainersSettings, asked), asked.get("rope_scaling_factor")
    if factor and not theirs.use_rope_scaling and factor.value != earlier.get("rope_scaling_factor"):
        raise InputError(f"{factor} has no effect without --use-rope-scaling; add that, or remove it")
    files = list(asked["valid_data"].value) if theirs.valid_data_path else []
    if len(files) > 1 and files != earlier.get("valid_data"):
        raise InputError(
            f"{asked['valid_data_path']} would be scored as one blend, which megatrain lacks; give the files to "
            "--valid-data, which scores each and selects the best by the first"
        )


def lengths_in_iterations(asked: Choices, samples: int, tokens: int) -> Choices:
    """Those that were given in samples or tokens, of which an iteration has so many."""
    lengths = {}
    for names in LENGTHS:
        length, units = names[0], dict(zip(names, (1, samples, tokens), strict=True))
        given = {name: asked[name] for name in units if name in asked}
        if not given.keys() - {length}:
            continue
        if len(given) > 1 and length != "train_iters":
            raise InputError(f"{' and '.join(map(str, given.values()))} set the same thing; remove one")
        if "rampup_batch_size" in asked:
            raise InputError(f"{[*given.values()][-1]} needs one batch size; give it in iterations, or no ramp-up")
        # Megatron runs whole batches: as many as fit in the samples, or until the tokens are reached.
        counts = {
            name: choice.value // units[name] if name.endswith("samples") else math.ceil(choice.value / units[name])
            for name, choice in given.items()
        }
        least = min(counts, key=counts.__getitem__)
        lengths[length] = Choice(max(counts[least], int(length != "lr_warmup_iters")), given[least].origin)
    return lengths


def _files_in(folder: str) -> dict[str, str]:
    path = Path(folder).expanduser()
    files: dict[str, str] = {}
    for name, stems in _SPLIT_STEMS.items():
        found = sorted(str(file) for file in path.glob("*") if file.name.partition(".")[0].lower() in stems)
        if len(found) > 1 or not (found or name != "train_data"):
            raise InputError(
                f"--data-dir {folder} has {' and '.join(found) or 'no file named train'}; name the files with "
                "--train-data, --valid-data and --test-data instead"
            )
        files |= {name: found[0]} if found else {}
    return files


def _settle_tokenizer(kind: Choice, choices: Choices) -> None:
    if kind.value not in _TOKENIZERS:
        raise InputError(f"{kind} is not known{suggestion(kind.value, _TOKENIZERS) or '; name one with --tokenizer'}")
    is_named = choices.keys() & {"tokenizer", "load_pretrained"}
    if kind.value == "CharacterLevelTokenizer":
        agree(choices, "tokenizer", Choice("char", kind.origin))
    elif kind.value == "NullTokenizer" and "vocab_size" in choices:  # it adds an id for the end of a document
        choices["vocab_size"] = Choice(choices["vocab_size"].value + 1, choices["vocab_size"].origin)
    elif not (is_named or (kind.value == "GPT2BPETokenizer" and "vocab_file" in choices)):
        raise InputError(f"{kind} needs {_TOKENIZERS[kind.value]}")


def _check_cloze(theirs: OtherTrainersSettings, choices: Choices) -> None:
    if "pattern" in choices:
        return
    way_out = "write yours with --pattern and, for classify, --label-words"
    if theirs.pattern_id is not None:
        raise InputError(f"{choices['pattern_id']} names a pattern of GLM's, which megatrain lacks; {way_out}")
    if theirs.cloze_eval and ("task" not in choices or choices["task"].value != "multiple-choice"):
        raise InputError(f"--cloze-eval needs a pattern, and GLM's own are not here; {way_out}")
