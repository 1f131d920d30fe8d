"""The suites of docs/stacks.md."""

import re
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "stacks.md"
SUITES = {name: text for text, name in re.findall(r"```yaml\n(name: (\w+)\n.*?)```", GUIDE.read_text(), re.DOTALL)}
