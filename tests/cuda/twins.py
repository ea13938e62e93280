"""Computes on the CPU what a CUDA kernel would have. For most operators that is the same operator."""

import math
from itertools import chain, pairwise

import torch

from tests.cuda import IS_HOLLOW

LARGE = 2**18  # elements, beyond which a hollow tensor has no values


def is_hollow(tensor):
    return IS_HOLLOW and isinstance(tensor, torch.Tensor) and tensor.numel() > LARGE


def by_name(operator, arguments, keywords):
    """Return all of a call's arguments by their names in the operator's schema."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, arguments, strict=False)) | keywords


def twin_of(operator, arguments, keywords):
    name = operator.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        return _attention(name.endswith("backward"), **by_name(operator, arguments, keywords))
    if name.startswith("_fused_rms_norm"):
        return torch._decomp.decomposition_table[operator](*arguments, **keywords)
    return _TWINS.get(name, operator)(*arguments, **keywords)


def _attention(is_backward, query, key, value, is_causal, scale, attn_bias=None, **others):
    """Return attention's output, or its gradients. It has no dropout."""
    groups = key.shape[1]
    key, value = (each.repeat_interleave(query.shape[1] // groups, 1) for each in (key, value))
    scale = scale or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale + (0 if attn_bias is None else attn_bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf(), 0)  # a row that is all masked gives zeros
    if not is_backward:
        return [weights @ value]
    d_output = others.get("grad_out", others.get("grad_out_"))
    d_weights = d_output @ value.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    d_key, d_value = (
        each.unflatten(1, (groups, -1)).sum(2) for each in (d_scores.mT @ query * scale, weights.mT @ d_output)
    )
    return [d_scores @ key * scale, d_key, d_value, d_scores]


def _grouped_product(left, right, ends, *unused, **more_unused):
    spans = [slice(*span) for span in pairwise([0, *ends.tolist()])]
    if right.dim() == 2:
        return torch.stack([left[:, span] @ right[span] for span in spans])
    product = left.new_full((len(left), right.shape[-1]), math.nan)  # the kernel leaves rows past the last end alone
    for span, matrix in zip(spans, right, strict=True):
        product[span] = left[span] @ matrix
    return product


def _scaled_product(left, right, left_scale, right_scale, *unused, **more_unused):
    return (left.float() * left_scale) @ (right.float() * right_scale)


_TWINS = {
    "_scaled_mm": _scaled_product,
    "_grouped_mm": _grouped_product,
    "_softmax": lambda values, dim, widens: values.softmax(dim),
    "_log_softmax": lambda values, dim, widens: values.log_softmax(dim),
    "histc": lambda values, *bins, **more: values.double().histc(*bins, **more),  # only CUDA's takes integers
    "log_sigmoid_backward": lambda gradient, values, buffer: gradient * (-values).sigmoid(),  # CUDA's has no buffer
}


def give_values_to_fused_adam(module):
    """DeepSpeed's Adam is no operator of torch's, so its launcher is followed by the same step in torch."""
    from tests.cuda.costs import charging
    from tests.cuda.values import on_host

    launch = module.MultiTensorApply.__call__

    def launch_and_step(self, kernel, flag, tensors, lr, beta1, beta2, eps, step, is_decoupled, corrects, decay):
        gradients, *states = tensors  # it reads all, and writes the states
        with charging("FusedAdam", moved=sum(each.nbytes for each in chain(gradients, *states, *states))):
            launch(self, kernel, flag, tensors, lr, beta1, beta2, eps, step, is_decoupled, corrects, decay)
        corrections = [1 - beta**step if corrects else 1 for beta in (beta1, beta2)]
        for own in zip(*tensors, strict=True):
            gradient, weight, mean, squares = map(on_host, own)
            if is_hollow(weight):
                continue
            if not is_decoupled:
                gradient = gradient + decay * weight
            mean.lerp_(gradient, 1 - beta1)
            squares.lerp_(gradient * gradient, 1 - beta2)
            update = mean / corrections[0] / ((squares / corrections[1]).sqrt() + eps)
            weight -= lr * (update + decay * weight if is_decoupled else update)

    module.MultiTensorApply.__call__ = launch_and_step
