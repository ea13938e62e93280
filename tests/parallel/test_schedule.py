"""The pipeline's schedule, played out on a clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.parallel.schedule import (
    Step,
    forward_steps,
    idle_share,
    most_unconfirmed,
    receiver_of,
    timetable,
    training_steps,
)


def play(steps_by_rank, chunks):
    """Return when each step ends, if a forward step takes 1 and a backward step 2. It fails on a deadlock."""
    stages = len(steps_by_rank)
    last = stages * chunks - 1

    def neighbour(rank, step, direction):
        number = step.chunk * stages + rank + (direction if step.is_forward else -direction)
        return (number % stages, step._replace(chunk=number // stages)) if 0 <= number <= last else None

    ends, done = {}, [0] * stages
    while done != [len(steps) for steps in steps_by_rank]:
        before = len(ends)
        for rank, steps in enumerate(steps_by_rank):
            for index, step in list(enumerate(steps))[done[rank] :]:
                needs = [neighbour(rank, step, -1), (rank, steps[index - 1]) if index else None]
                needs += [] if step.is_forward else [(rank, step._replace(is_forward=True))]
                needs += [neighbour(rank, old, +1) for old in steps[: max(0, index - most_unconfirmed(stages))]]
                if any(need and need not in ends for need in needs):
                    break
                ends[rank, step] = max((ends[need] for need in needs if need), default=0) + 2 - step.is_forward
                done[rank] += 1
        assert len(ends) > before, "deadlock"
    return ends


layouts = (st.integers(1, 14), st.integers(2, 5), st.integers(1, 4))


@given(*layouts)
def test_every_pass_runs_once_with_no_deadlock_and_messages_arrive_in_order(batches, stages, chunks):
    steps = [training_steps(batches, stages, chunks, rank) for rank in range(stages)]
    everything = [Step(way, b, c) for way in (False, True) for b in range(batches) for c in range(chunks)]
    assert all(sorted(own) == everything for own in steps)
    play(steps, chunks)
    play([forward_steps(batches, stages, chunks)] * stages, chunks)
    for way in (True, False):
        orders = [[(step.batch, step.chunk) for step in own if step.is_forward == way] for own in steps]
        assert all(order == orders[0] for order in orders)
        wrapped = [(batch, chunk + 1) for batch, chunk in orders[0] if chunk < chunks - 1]
        assert wrapped == [each for each in orders[0] if each[1]]


def play_with_waits(batches, stages, chunks, is_training):
    """Return the time of the last step's end, if each step begins by waiting until its rank's sends are asked for."""
    programs = []
    for rank in range(stages):
        table, program = timetable(batches, stages, chunks, rank, is_training), []
        for index, step in enumerate([*(step for step, _ in table), None]):
            program += [("send", receiver_of(sent, rank, stages, chunks)) for sent, due in table if due == index]
            if step:
                is_input = step.chunk * stages + rank != (0 if step.is_forward else stages * chunks - 1)
                receive, wait = [("receive", (rank, step))] * is_input, [("wait", None)]
                program += wait + receive if step.is_forward and rank else receive + wait
                program.append(("compute", 2 - step.is_forward))
        programs.append([(action, what) for action, what in program if action != "send" or what])

    sent_at, asked, own, now = {}, set(), [set() for _ in programs], [0] * stages
    while any(programs):
        before = sum(map(len, programs)), len(asked)
        for rank, program in enumerate(programs):
            while program:
                action, what = program[0]
                if action == "send":
                    sent_at[what] = now[rank]
                    own[rank].add(what)
                elif action == "receive":
                    asked.add(what)
                    if what not in sent_at:
                        break
                    now[rank] = max(now[rank], sent_at[what])
                elif action == "compute":
                    now[rank] += what
                elif not own[rank] <= asked:
                    break
                program.pop(0)
        assert (sum(map(len, programs)), len(asked)) != before, "deadlock"
    return max(now)


@given(*layouts)
def test_holding_tensors_back_costs_no_time_and_lets_every_step_wait_for_its_gpu(batches, stages, chunks):
    at_once = play([training_steps(batches, stages, chunks, rank) for rank in range(stages)], chunks)
    assert play_with_waits(batches, stages, chunks, is_training=True) == max(at_once.values())
    play_with_waits(batches, stages, chunks, is_training=False)


@given(*layouts)
def test_a_chunks_last_backward_pass_is_the_last_batchs(batches, stages, chunks):
    for rank in range(stages):
        last = {step.chunk: step.batch for step in training_steps(batches, stages, chunks, rank) if not step.is_forward}
        assert last == dict.fromkeys(range(chunks), batches - 1)


def test_two_chunks_halve_the_idle_time_of_4_stages_and_8_passes():
    def idle(chunks):
        """In units of a whole stage's forward pass."""
        ends = play([training_steps(8, 4, chunks, rank) for rank in range(4)], chunks)
        total = max(ends.values()) / chunks
        assert (total - 24) / total == pytest.approx(idle_share(8, 4, chunks))
        return total - 24

    assert (idle(1), idle(2)) == (9, 4.5)
