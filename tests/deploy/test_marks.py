"""The check behind test_faults.py can fail."""

import pytest

from marks import Push, Weights, faults, setbacks

PUSHES = {
    0: Push(0, accepted=True, step=1, count=2),
    1: Push(0),  # Its worker died, and it was counted.
    2: Push(0, accepted=False, step=1, count=2),
    3: Push(1, accepted=True, step=2, count=1),  # Undone.
    4: Push(1, accepted=True, step=2, count=1),
    5: Push(1),  # Its worker died, and it was not counted.
}
RIGHT = {0: 1, 1: 1, 4: 1}


def test_the_right_weights_pass():
    assert faults(Weights(2, [RIGHT, RIGHT]), PUSHES, undone={3}) == []


@pytest.mark.parametrize(
    ("fault", "weights"),
    [
        ("lost", Weights(2, [RIGHT | {0: 0}] * 2)),
        ("doubled", Weights(2, [RIGHT | {0: 2}] * 2)),
        ("torn", Weights(2, [RIGHT, RIGHT | {0: 0}])),
        ("torn", Weights(2, [RIGHT, RIGHT | {5: 1}])),
        ("invented", Weights(2, [RIGHT | {9: 1}] * 2)),
        ("counted though", Weights(2, [RIGHT | {2: 1}] * 2)),
        ("counted though", Weights(2, [RIGHT | {3: 1}] * 2)),
        ("miscounted", Weights(2, [RIGHT | {1: 0}] * 2)),
        ("miscounted", Weights(2, [RIGHT | {5: 1}] * 2)),
        ("miscounted", Weights(3, [RIGHT] * 2)),
    ],
)
def test_wrong_weights_fail(fault, weights):
    assert faults(weights, PUSHES, undone={3})[0].startswith(fault)


@pytest.mark.parametrize(
    ("push", "found"),
    [
        (Push(5, accepted=True, step=6, count=1), []),
        (Push(5, accepted=False, step=7, count=1), []),
        (Push(5), ["unanswered"]),
        (Push(5, accepted=False, step=3, count=1), ["went back or stood still"]),
        (Push(5, accepted=False, step=5, count=1), ["went back or stood still"]),
    ],
)
def test_a_setback_is_found(push, found):
    assert [one.partition(":")[0] for one in setbacks({0: push})] == found
