"""The optimizers and settings that are generated from the descriptions in spec/."""

import inspect
import pickle
import sys

import pytest
import torch

import gradpool

from support import ROOT, run

IN_PYTORCH = [name for name in gradpool.__all__ if name in torch.optim.__all__]


def test_the_generated_file_is_current():
    wanted = run(sys.executable, ROOT / "scripts/generate_python.py")
    assert (ROOT / "python/gradpool/_described.py").read_text() == wanted, "Run ./run generate"


@pytest.mark.parametrize("name", sorted(set(IN_PYTORCH) - {"Optimizer"}))
def test_arguments_have_pytorchs_defaults_and_order(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    ours = {key: value for key, value in vars(getattr(gradpool, name)()).items() if key in theirs}
    assert ours == {key: theirs[key].default for key in ours}
    assert list(ours) == [key for key in theirs if key in ours]
    assert "lr" in ours


def test_an_optimizer_that_was_pickled_before_it_had_maximize_loads():
    stored = b"cgradpool._optimizers\nAdagrad\n)\x81}Vlr\nF0.5\nsb."
    assert pickle.loads(stored) == gradpool.Adagrad(lr=0.5)
