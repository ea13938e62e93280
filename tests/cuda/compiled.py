"""Gives values to compiled code. Triton compiles and launches its kernels, and the graph also runs eagerly."""

import copy

import torch
from torch.utils._pytree import tree_map_only

from tests.cuda import IS_HOLLOW
from tests.cuda.costs import charge_for_compiled_kernels
from tests.cuda.counting import recording_waits
from tests.cuda.values import on_host, recording_reads, replaying_reads


def give_values(compile_fx):
    from torch._functorch import config as autograd_config
    from torch._inductor.runtime.benchmarking import benchmarker

    # A kernel takes no time here, so there is nothing to choose between, and a timing would repeat it without end.
    compile_fx.config.triton.autotune_pointwise = False
    benchmarker.benchmark_gpu = lambda *arguments, **keywords: 1.0
    if IS_HOLLOW:
        charge_for_compiled_kernels()
        return
    autograd_config.enable_autograd_cache = False  # what comes from this cache has no graph
    compile_graph = compile_fx._compile_fx_inner

    def compile_with_values(graph, *arguments, **keywords):
        eager = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # the compiler changes its own
        compiled = compile_graph(graph, *arguments, **keywords)
        if "cuda" in getattr(compiled, "device_types", ()):
            compiled.current_callable = _with_values(compiled.current_callable, eager)
        return compiled

    compile_fx._compile_fx_inner = compile_with_values


def leave_untuned(autotuner):
    """Have a library's Triton kernels compile only their first variant, since none takes any time here."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda self, keywords: prune(self, keywords)[:1]
    autotuner.Autotuner._bench = lambda *arguments, **keywords: [1.0, 1.0, 1.0]


def _with_values(launch, eager):
    def run(inputs):
        # The eager graph's waits are set aside, since they are not the compiled code's.
        with recording_waits(), recording_reads() as reads, torch.no_grad():
            values = tree_map_only(torch.Tensor, lambda each: on_host(each).clone(), eager(*inputs))
        with replaying_reads(reads):
            results = launch(inputs)
        for result, value in zip(results, values, strict=True):
            if isinstance(result, torch.Tensor):
                _fill_even_if_expanded(on_host(result), value)
        return results

    return run


def _fill_even_if_expanded(tensor, values):
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor.detach()[once] = values[once]
