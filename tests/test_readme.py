"""The README's first example, as far as it goes without a GPU. `make test-wheel` runs this on the installed wheel."""

import ast
import re
from pathlib import Path

import pytest

README = Path(__file__).parents[1] / "README.md"


@pytest.mark.since("9.8")
def test_the_first_example_is_planned():
    """Runs the example up to the first call of a fused function, and compiles that call for an H100."""
    namespace = {"__name__": "readme"}

    def run(node, mode):
        return eval(compile(node, README, mode), namespace)

    for statement in ast.parse(re.search(r"(?ms)^```python\n(.*?)^```$", README.read_text())[1]).body:
        for call in [] if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
            is_named_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
            if is_named_call and hasattr(function := namespace.get(call.func.id), "compile"):
                plan = function.compile(*(run(ast.Expression(x), "eval") for x in call.args), target="h100")
                assert any(step.engine for step in plan.steps), plan.explain()
                return
        run(ast.Module([statement], []), "exec")
    pytest.fail("the README's first example calls no fused function")
