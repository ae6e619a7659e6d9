"""Compares what the workers of one_hot.cc were told with the marks that their pushes left."""

import json
from collections import Counter
from dataclasses import dataclass


@dataclass
class Push:
    local_step: int
    # The verdict, with the step that came back and that step's number of pushes.
    accepted: bool | None = None  # None if none came.
    step: int | None = None
    count: int | None = None


@dataclass
class Weights:
    step: int
    copies: list[dict[int, float]]  # Each has the cells that are not 0.


def parse_pushes(output: str) -> dict[int, Push]:
    """One worker's pushes by their cells, in order."""
    pushes = {}
    for line in output.splitlines():
        event = json.loads(line)
        cell = event.pop("cell")
        if "local_step" in event:
            assert cell not in pushes, f"cell {cell} was claimed twice"
            pushes[cell] = Push(**event)
        else:
            pushes[cell] = Push(pushes[cell].local_step, **event)
    return pushes


def parse_weights(output: str) -> Weights:
    step, *copies = map(json.loads, output.splitlines())
    return Weights(step, [dict(copy) for copy in copies])


def faults(weights: Weights, pushes: dict[int, Push], undone: set[int]) -> list[str]:
    """What is wrong with the weights. `undone` are the pushes that a restore took back.

    A push must have left 1 in every copy if it was accepted, and nothing if it was refused or
    undone. One with no verdict may have done either, but its step must then have counted it so.
    """
    found = []
    marks_in_step = Counter()
    for cell in sorted(set(pushes).union(*weights.copies)):
        marks = [copy.get(cell, 0) for copy in weights.copies]
        push = pushes.get(cell)
        if len(set(marks)) > 1:
            found.append(f"torn: {push} left {marks}")
        elif push is None:
            found.append(f"invented: no push named cell {cell}")
        elif marks[0] not in (0, 1):
            found.append(f"doubled: {push} left {marks[0]}")
        elif marks[0] and (cell in undone or push.accepted is False):
            found.append(f"counted though refused or undone: {push}")
        elif marks[0]:
            marks_in_step[push.local_step] += 1
        elif push.accepted and cell not in undone:
            found.append(f"lost: {push}")

    if odd_steps := set(marks_in_step) ^ set(range(weights.step)):
        found.append(f"miscounted: at step {weights.step}, the marks of steps {sorted(odd_steps)}")
    for cell, push in pushes.items():
        saw_its_step = push.accepted and cell not in undone and push.step == push.local_step + 1
        if saw_its_step and push.count != marks_in_step[push.local_step]:
            found.append(f"miscounted: {push} has {marks_in_step[push.local_step]} in its step")
    return found


def setbacks(pushes: dict[int, Push]) -> list[str]:
    """The pushes that had no verdict, or one with no later step. Standbys allow neither."""
    found = []
    for push in pushes.values():
        if push.accepted is None:
            found.append(f"unanswered: {push}")
        elif push.step <= push.local_step:
            found.append(f"went back or stood still: {push}")
    return found
