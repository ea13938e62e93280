"""The backward pass of the chunked delta rule. It runs each segment again from its state, so only those are kept.

The shapes and names are those of `chunks.py`, and `of_x` is the gradient of `x`.
"""

import torch
from torch import Tensor

from megatrain.models.delta.chunks import Segment, Tokens


def gradients_in_chunks(of_outputs: Tensor, tokens: Tokens, states: Tensor) -> Tokens:
    """Return the gradients of the tokens, given the state before each segment."""
    gradients = Tokens(*(each.new_empty(each.shape) for each in tokens))
    of_state = tokens.empty_state()
    with torch.autocast(of_outputs.device.type, enabled=False):
        for span, state in reversed(list(zip(tokens.spans(), states, strict=True))):
            segment = Segment(tokens, span, state)
            own, of_state = _pull_back(segment, segment.by_chunk(of_outputs[:, span]), of_state)
            for whole, part in zip(gradients, own, strict=True):
                whole[:, span] = segment.by_position(part)
    return gradients


def _pull_back(segment: Segment, of_outputs: Tensor, of_last_state: Tensor) -> tuple[Tokens, Tensor]:
    """Return the gradients of a segment's tokens, by chunk, and that of the state before it."""
    dtype, wide = of_outputs.dtype, of_last_state.dtype
    of_steps, of_values, of_next_states, of_first_state = _scan_backwards(segment, of_outputs, of_last_state)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(-1, keepdim=True).to(wide)

    # What passes through the state between chunks.
    of_faded_queries = of_outputs @ segment.states.mT
    against_faded_keys = of_values @ segment.states.mT  # their gradient, negated
    of_lasting_keys = segment.corrections @ of_next_states.mT
    of_queries = _over_the_group(of_faded_queries * segment.since_start.to(dtype))
    of_keys = of_lasting_keys * segment.until_end.to(dtype)
    of_keys = _over_the_group(of_keys.addcmul_(against_faded_keys, segment.since_start.to(dtype), value=-1))

    # What passes between the positions of one chunk.
    of_reads = (of_outputs @ segment.corrections.mT).to(wide)
    against_system = (of_steps @ segment.corrections.mT) * segment.between
    of_scores = _over_the_group(of_reads * segment.between).to(dtype)
    against_overlaps = (_over_the_group(against_system * segment.betas) * segment.earlier).to(dtype)
    of_queries += of_scores @ segment.keys
    of_keys += of_scores.mT @ segment.queries - (against_overlaps + against_overlaps.mT) @ segment.keys
    against_system *= segment.overlaps
    of_betas = dot(of_steps, torch.stack(segment.errors)) - against_system.sum(-1, keepdim=True)

    # The gradients of the decays' logarithms, and so of each term of their sums.
    of_between = of_reads.mul_(segment.reads).addcmul_(against_system, segment.betas, value=-1)
    of_between[..., -1:, :] += dot(of_lasting_keys, segment.lasting_keys).mT
    of_since_start = dot(of_faded_queries, segment.faded_queries) - dot(against_faded_keys, segment.faded_keys)
    of_since_start[..., -1:, :] += dot(of_next_states, segment.states).sum(-2, keepdim=True) * segment.over_the_chunk
    of_terms = (of_between @ segment.earlier.T).add_(of_since_start).mul_(segment.causal)
    return Tokens(of_queries, of_keys, of_values, of_terms.sum(-2)[..., None], of_betas), of_first_state


def _scan_backwards(segment: Segment, of_outputs: Tensor, of_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the errors times their betas, the values, each chunk's last state and the first state."""
    of_corrections = segment.reads.mT @ of_outputs
    of_read_states = segment.faded_queries.mT @ of_outputs
    betas = segment.betas.to(of_outputs.dtype)
    of_steps, of_values = torch.empty_like(of_outputs), torch.empty_like(of_outputs)
    of_next_states = torch.empty_like(segment.states)
    for chunk in reversed(range(len(of_outputs))):
        of_next_states[chunk] = of_state
        of_corrections[chunk].add_(segment.lasting_keys[chunk] @ of_next_states[chunk])
        torch.matmul(segment.inverse[chunk].mT, of_corrections[chunk], out=of_steps[chunk])
        torch.mul(of_steps[chunk], betas[chunk], out=of_values[chunk])
        of_own = of_read_states[chunk].sub_(segment.faded_keys[chunk].mT @ of_values[chunk])
        of_state = torch.addcmul(of_own, of_state, segment.over_the_chunk[chunk])
    return of_steps, of_values, of_next_states, of_state


def _over_the_group(x: Tensor) -> Tensor:
    """Add up the value heads of each key head."""
    return x if x.shape[3] == 1 else x.sum(3, keepdim=True)
