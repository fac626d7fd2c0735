"""Nothing that programs or compiled extensions rely on is lost. Additions pass; `make snapshot` records them."""

import pytest
from support.compatibility import public_names

from cudnn_cy import bindings as b


def lost(generated):
    promised = {name: x for name, x in public_names.read()[1].items() if public_names.is_generated(name) == generated}
    assert len(promised) > 300
    return "\n".join(public_names.broken(promised, public_names.facts()))


def test_the_hand_written_names_and_abi_are_kept():
    assert not lost(generated=False)


def test_the_generated_names_and_abi_are_kept():
    if public_names.read()[0] > b.VERSION:
        pytest.skip("these bindings are from older headers than the snapshot")
    assert not lost(generated=True)


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("(x, y=1)", "(x, y=1, z=2, *, out=None)", True),
        ("(x, y)", "(x, y=0)", True),
        ("(x, *, y=1)", "(x, y=1)", True),
        ("(x, /)", "(input)", True),
        ("exists", "(x)", True),
        ("(x, y=1)", "(x)", False),
        ("(x, y=1)", "(x, z=1)", False),
        ("(x, y=1)", "(x, y=2)", False),
        ("(x, y=1)", "(x, y)", False),
        ("(x, y=1)", "(x, z=0, y=1)", False),
        ("(x, y=1)", "(x, *, y=1)", False),
        ("(x)", "(x, /)", False),
        ("(x)", "(x, *, y)", False),
        ("(*xs)", "(x=0, *xs)", False),
        ("(x, **options)", "(x)", False),
        ("= 2", "= 3", False),
        ("struct: int a", "struct: int a; int b", False),
        ("(x)", "exists", False),
        ("exists", None, False),
    ],
)
def test_what_counts_as_a_loss(old, new, is_kept):
    now = {"other": "exists"} | ({"name": new} if new else {})
    assert (public_names.broken({"name": old}, now) == []) == is_kept
