"""Gathers the source files that an export carries: its modelling file, any layers of the user's, and their imports.

`transformers` follows only relative imports within one folder. So `megatrain.models.layers` is copied as
`megatrain_models_layers.py`, and a user's `gated.py` as `own_gated.py`. Each import of such a file is made relative,
and nothing else in a file changes. The user's files are also kept as they are, in `layers/`, for megatrain's flags.
"""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path

from megatrain.config.model import ModelSettings
from megatrain.errors import InputError
from megatrain.models import public
from megatrain.models.own_layers import own_layers, substitutes_in

MODELLING_FILE = Path(__file__).resolve().with_name("modeling_megatrain.py")

_PACKAGE = Path(__file__).resolve().parents[3]
_PLAIN_KERNELS = f"{__package__}.plain_kernels"
_REPLACED = {
    "megatrain": public.__name__,
    "megatrain.config.options": _PLAIN_KERNELS,
    "megatrain.models.delta.rule": _PLAIN_KERNELS,
    "megatrain.models.experts.grouped": _PLAIN_KERNELS,
    "megatrain.models.products": _PLAIN_KERNELS,
    "megatrain.models.strips": _PLAIN_KERNELS,
}


def exported_sources(settings: ModelSettings) -> dict[str, str]:
    """Return the text of each file, by its name in the export."""
    files = _Files()
    text = files.with_relative_imports(MODELLING_FILE)
    if own_layers(settings):
        text = text.replace("SUBSTITUTES = Substitutes()\n", _substitutes(settings, files))
    users = [path for path in files.names if not path.is_relative_to(_PACKAGE)]
    originals = {original_of(path): path.read_text(encoding="utf-8") for path in users}
    return {f"{name}.py": source for name, source in files.sources.items()} | originals | {MODELLING_FILE.name: text}


def original_of(path: Path) -> str:
    """Return where an export has the unchanged copy of a file of the user's."""
    return f"layers/{path.name}"


def _substitutes(settings: ModelSettings, files: "_Files") -> str:
    """Return the lines of the modelling file that import the user's layers, and add their files."""
    earlier = set(files.sources)
    values = {field: repr(value) for field, value in substitutes_in(settings)._asdict().items()}
    values["crosses_documents"] = repr(substitutes_in(settings).crosses_documents and "a layer")
    lines = []
    for place, layer in own_layers(settings).items():
        lines.append(f"from .{files.add(layer.file)} import {layer.name} as {place}")
        values[place] = place
    # transformers copies only the files that are imported in this form.
    lines += [f"from .{name} import __name__ as _" for name in sorted(files.sources.keys() - earlier)]
    return "\n".join([*lines, "", f"SUBSTITUTES = Substitutes({', '.join(map('='.join, values.items()))})", ""])


class _Files:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self.names: dict[Path, str] = {}

    def add(self, path: Path) -> str:
        """Add a file and what it imports, and return its name as a module of the export."""
        if path not in self.names:
            if path.is_relative_to(_PACKAGE):
                parts = path.relative_to(MODELLING_FILE.parent if path.parent == MODELLING_FILE.parent else _PACKAGE)
                name = "_".join(["megatrain", *parts.with_suffix("").parts])
            else:
                name = "own_" + "".join(letter if letter.isalnum() else "_" for letter in path.stem)
            while name in self.names.values():
                name += "_"
            self.names[path] = name
            self.sources[name] = self.with_relative_imports(path)
        return self.names[path]

    def with_relative_imports(self, path: Path) -> str:
        lines = path.read_bytes().splitlines(keepends=True)
        nodes = ast.walk(ast.parse(b"".join(lines)))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            if (relative := self._relative(node, path)) != ast.unparse(node):
                first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
                changed = lines[first][: node.col_offset] + relative.encode() + lines[last][node.end_col_offset :]
                lines[first : last + 1] = [changed]
        return b"".join(lines).decode()

    def _relative(self, node: ast.Import | ast.ImportFrom, path: Path) -> str:
        if isinstance(node, ast.ImportFrom):
            names = {alias.name for alias in node.names}
            if node.module == "megatrain" and (others := names - {"*", *public.__all__}):
                raise _not_carried(path, f"megatrain.{min(others)}")
            file = _file_of("." * node.level + (node.module or ""), path)
            return ast.unparse(ast.ImportFrom(self.add(file), node.names, 1) if file else node)
        files = [_file_of(alias.name, path) for alias in node.names]
        statements = []
        for alias, file in zip(node.names, files, strict=True):
            if file and "." in (name := alias.asname or alias.name):
                raise _not_carried(path, name)
            statements.append(f"from . import {self.add(file)} as {name}" if file else f"import {ast.unparse(alias)}")
        return "; ".join(statements) if any(files) else ast.unparse(node)


def _file_of(module: str, importer: Path) -> Path | None:
    """Return the file of a module that the export must carry, or None for an installed one."""
    first = module.partition(".")[0]
    if first == "megatrain":
        is_of_the_model = module.startswith(("megatrain.models.", "megatrain.config.model"))
        if not (is_of_the_model or module in _REPLACED or importer.is_relative_to(_PACKAGE)):
            raise _not_carried(importer, module)
        spec = find_spec(_REPLACED.get(module, module))
        assert spec and spec.origin
        return Path(spec.origin).resolve()
    if importer.is_relative_to(_PACKAGE) or first in sys.stdlib_module_names:
        return None
    if (importer.parent / first / "__init__.py").is_file():
        raise _not_carried(importer, f"the package {first}")
    return neighbour if (neighbour := importer.with_name(f"{first}.py")).is_file() else None


def _not_carried(importer: Path, what: str) -> InputError:
    return InputError(
        f"{importer} imports {what}, which an export can't carry; keep the layer in a file that imports only installed "
        f"packages, the files beside it, and megatrain's {', '.join(public.__all__)}"
    )
