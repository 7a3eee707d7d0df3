import re
from pathlib import Path

from attnfuse.patterns.lift import RULES


def test_the_worked_example_of_a_rule():
    (source,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/patterns.md").read_text(), re.DOTALL
    )
    try:
        exec(source, {"__name__": "example"})
        assert "leaky_relu" in RULES
    finally:
        RULES.pop("leaky_relu", None)
