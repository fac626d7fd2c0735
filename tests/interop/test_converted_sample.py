"""A converted layer that an earlier release pickled still loads and runs. This needs no PyTorch."""

import pickle

from support.project import ROOT
from support.running import array, check


def test_the_stored_sample_gives_what_its_module_gave(run):
    sample = pickle.loads((ROOT / "tests/data/converted-1.pickle").read_bytes())
    assert list(sample["layer"].state_dict())[-2:] == ["head.weight", "head.bias"]
    results = run(sample["layer"].freeze(), array(sample["x"], "float64"))
    check(results, {"logits": sample["logits"]}, "float64")
