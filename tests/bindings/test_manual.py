import re

from support.project import ROOT, run_python


def test_the_examples_in_the_manual_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/bindings.md").read_text(), flags=re.S)
    assert len(examples) == 3
    assert run_python("".join(examples) + "print('done')") == "done"
