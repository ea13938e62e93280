"""A contract for `lint-imports`: no file imports itself through others, not even inside a function or for types."""

from graphlib import CycleError, TopologicalSorter

import grimp
from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    def check(self, graph, verbose):
        whole = grimp.build_graph("megatrain", cache_dir=None)  # the linter's own leaves out imports for types
        try:
            TopologicalSorter({name: whole.find_modules_directly_imported_by(name) for name in whole.modules}).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["circle"]))
