"""Imports the user's code that a flag names."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from megatrain.errors import InputError, suggestion
from megatrain.utils.seeds import derive_seed
from megatrain.utils.torchao_import import reveal_torchao


def import_named(reference: str, flag: str) -> Any:
    """Return the object that FILE.py:NAME means."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        problem = f"{file} is not a Python file" if file else "that is not built in"
        raise InputError(f"{flag} {reference}: {problem}; give FILE.py:NAME, or see `megatrain pretrain --help`")
    module_name = f"megatrain_user_{derive_seed(str(path), path.stat().st_mtime_ns)}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        reveal_torchao()
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise InputError(
                f"{flag} {reference} failed to import ({type(error).__name__}: {error}); mend it"
            ) from None
    names = vars(sys.modules[module_name])
    if name not in names:
        raise InputError(f"{flag} {reference}: {file} defines no {name}{suggestion(name, names) or '; check the name'}")
    return names[name]
