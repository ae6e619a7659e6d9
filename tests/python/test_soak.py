"""A job meets seeded faults with no operator's help, and must end exact and no larger."""

import contextlib
import os
import time

import numpy as np
import pytest
from soak import OTHER_FAULTS, RESTARTS, Soak

# A daemon may be killed before the job's first step is saved.
pytestmark = pytest.mark.filterwarnings("ignore:.*has gone back from step .* to its start")

SEED = int(os.environ.get("GRADPOOL_SEED", "1"))


def least_sizes(soak):
    """Of each daemon's descriptors, threads and MiB, while its pool gives freed buffers back."""
    samples, end = [], time.monotonic() + 35
    while time.monotonic() < end:
        soak.train()
        samples.append(
            [
                (d.descriptors(), d.status("Threads"), d.status("RssAnon") >> 10)
                for d in soak.daemons
            ]
        )
    return np.min(samples, axis=0)


def test_a_job_ends_exact_after_one_fault_of_each_kind(tmp_path):
    with contextlib.ExitStack() as stack:
        soak = Soak(SEED, tmp_path, stack)
        faults = RESTARTS + OTHER_FAULTS
        soak.suffer(faults, len(faults))
        epochs, counts = soak.finish()
        assert set(counts.tolist()) == {epochs}


@pytest.mark.full
def test_a_job_ends_exact_and_its_daemons_no_larger_after_500_faults(tmp_path):
    with contextlib.ExitStack() as stack:
        soak = Soak(SEED, tmp_path, stack)
        # A restart would hide a leak, so the same two processes take the last 350.
        soak.suffer(3 * RESTARTS + OTHER_FAULTS, 150)
        soak.suffer(OTHER_FAULTS, 110)
        before = least_sizes(soak)
        soak.suffer(OTHER_FAULTS, 240)
        after = least_sizes(soak)
        epochs, counts = soak.finish()
    print(f"{epochs} epochs; descriptors, threads and MiB went from {before} to {after}")
    assert set(counts.tolist()) == {epochs}
    # Workers differ in their transport, and gRPC's pools in their threads.
    assert (after <= np.add(before, [8, 4, 16])).all()
