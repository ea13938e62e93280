"""Gathers the source files that an export carries: its modelling file, and all of megatrain that this imports.

`transformers` follows only relative imports within one folder. So `megatrain.models.layers` is copied as
`megatrain_models_layers.py`, and each import of it is made relative. Nothing else in a file changes.
"""

import ast
from importlib.util import find_spec
from pathlib import Path

MODELLING_FILE = Path(__file__).with_name("modeling_megatrain.py")

_PLAIN_KERNELS = f"{__package__}.plain_kernels"
_REPLACED = {
    "megatrain.config.options": _PLAIN_KERNELS,
    "megatrain.models.experts.grouped": _PLAIN_KERNELS,
    "megatrain.models.products": _PLAIN_KERNELS,
    "megatrain.models.strips": _PLAIN_KERNELS,
}


def exported_sources() -> dict[str, str]:
    """Return the text of each file, by its name in the export."""
    sources: dict[str, str] = {}
    waiting = {MODELLING_FILE.stem: MODELLING_FILE}
    while waiting:
        name, path = waiting.popitem()
        sources[f"{name}.py"], imported = _with_relative_imports(path.read_text(encoding="utf-8"))
        waiting |= {name: path for name, path in imported.items() if f"{name}.py" not in sources}
    return sources


def _with_relative_imports(text: str) -> tuple[str, dict[str, Path]]:
    """Return a file's text for the export, and the files that it imports, by their names there."""
    lines = text.splitlines(keepends=True)
    imported = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("megatrain."):
            module = _REPLACED.get(node.module, node.module)
            name = module.replace(f"{__package__}.", "megatrain.").replace(".", "_")
            spec = find_spec(module)
            assert spec and spec.origin
            imported[name] = Path(spec.origin)
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(f"from {node.module} ", f"from .{name} ")
    return "".join(lines), imported
