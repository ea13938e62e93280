"""A GPT and a training loop in plain torch, which share no code with megatrain's."""

import math

import torch
import torch.nn.functional as F


def gpt_logits(weights, tokens, layers, heads):
    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    length = tokens.shape[1]
    x = weights["embedding.tokens.weight"][tokens] + weights["embedding.positions.weight"][:length]
    future = torch.ones(length, length).triu(1).bool()
    for block in (f"blocks.{layer}" for layer in range(layers)):
        mixed = linear(norm(x, f"{block}.attention_norm"), f"{block}.attention.qkv")
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in mixed.chunk(3, -1))
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
        x = x + linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), f"{block}.attention.out")
        inner = linear(norm(x, f"{block}.feed_forward_norm"), f"{block}.feed_forward.up")
        x = x + linear(F.gelu(inner, approximate="tanh"), f"{block}.feed_forward.out")
    return norm(x, "norm") @ weights["embedding.tokens.weight"].T


def plain_loop(parameters, mean_loss, batches, rates, weight_decay=0.01, clip=1.0, optimizer=torch.optim.AdamW):
    """Each batch in one piece. Returns the losses and the gradient norms."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    adam, losses, norms = optimizer(groups), [], []
    for batch, rate in zip(batches, rates, strict=True):
        adam.zero_grad()
        loss = mean_loss(batch)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, clip or math.inf).item())
        losses.append(loss.item())
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
    return losses, norms
