"""Completes the null runtime in each Python process, once that imports a library that it concerns."""

import sys
from importlib.machinery import PathFinder
from pkgutil import resolve_name

AFTER_IMPORT = {
    "torch": "tests.cuda.values:give_values",
    "torch._inductor.compile_fx": "tests.cuda.compiled:give_values",
    "triton.runtime.autotuner": "tests.cuda.compiled:leave_untuned",
    "deepspeed.ops.adam.multi_tensor_apply": "tests.cuda.twins:give_values_to_fused_adam",
}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in AFTER_IMPORT or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_complete(module):
            execute(module)
            resolve_name(AFTER_IMPORT[name])(module)

        spec.loader.exec_module = execute_and_complete
        return spec


sys.meta_path.insert(0, Finder)
