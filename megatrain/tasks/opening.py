"""Opens a run's data, whichever way it is given: as text, as tables, or as the user's own datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from megatrain.config.settings import Settings
from megatrain.config.values import named_files
from megatrain.data.data_sets import DataSet
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Examples, check_dataset
from megatrain.data.schedule import Blend
from megatrain.data.streams import Stream, is_stream
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.errors import InputError
from megatrain.tasks.registry import TABLE_TASKS
from megatrain.tasks.run_data import Learner, RunData, samples_to_score, vocab_size_of
from megatrain.tasks.tables import open_tables
from megatrain.tasks.texts import open_texts


def open_data(
    settings: Settings, datasets: Sequence[Any], learner: Learner, has_epochs: bool, say: Callable[[str], None]
) -> RunData:
    """Open the files that the settings name, or else the user's `datasets` for training, validation and test."""
    files = settings.finetuning
    has_datasets = any(dataset is not None for dataset in datasets)
    if has_datasets and (files.train_data or settings.reports.valid_data or files.test_data):
        raise InputError("train_data, valid_data and test_data mix files with datasets; pass one kind")
    if has_datasets and settings.data.data_path:
        raise InputError("data_path and train_data, valid_data or test_data both give the data; pass one kind")
    if datasets[0] is None and not (files.train_data or settings.data.data_path):
        flag = "--train-data" if has_epochs else "--data-path"
        raise InputError(f"there is no data to train on; give {flag} FILE, or train_data in Python")
    if has_datasets:
        return _own_datasets(settings, datasets, learner, has_epochs)

    is_table = settings.training.task in TABLE_TASKS
    valid = named_files(settings.reports.valid_data, "--valid-data")
    if files.train_data and len(valid) == 1:
        valid = {"validation": next(iter(valid.values()))}
    dataset = DataSet.open(files.train_data, is_table) if files.train_data and not valid else None
    if files.train_data and dataset and (split := dataset.held_out_split()):
        valid = {"validation": files.train_data}
        say(f"{dataset.name}: validating on its {split} split")
    return (open_tables if is_table else open_texts)(settings, valid, learner, say)


def _own_datasets(settings: Settings, datasets: Sequence[Any], learner: Learner, has_epochs: bool) -> RunData:
    training, valid, test = datasets
    if isinstance(valid, dict) and not valid:
        raise InputError("valid_data names no set; give at least one, or None")
    sets = {} if valid is None else valid if isinstance(valid, dict) else {"validation": valid}
    most = None if has_epochs else samples_to_score(settings)
    if most == 0:
        sets, test = {}, None

    if stream := Stream(training, "train_data") if is_stream(training) else None:
        size = mark = stream.describe()
    else:
        check_dataset(training, "train_data")
        size, mark = f"{len(training):,} examples", str(len(training))
    tokenizer = choose_tokenizer(settings.tokenizer, learner.tokenizer, lambda: "")
    tokenizer, gained = learner.fitted(tokenizer, settings.tokenizer) if tokenizer else (None, range(0))
    return RunData(
        training=Blend([], []) if stream else Blend([Examples(training, settings.training.seed)], [1]),
        has_epochs=has_epochs,
        fingerprints=[{"name": "train_data", "size": size, "share": 1.0, "fingerprint": mark}],
        tokenizer=tokenizer,
        vocab_size=vocab_size_of(settings, tokenizer, [], gained),
        gained_ids=gained,
        validation={str(name): HeldOut.of(each, "valid_data", most) for name, each in sets.items()},
        test=None if test is None else HeldOut.of(test, "test_data", most),
        stream=stream,
    )
