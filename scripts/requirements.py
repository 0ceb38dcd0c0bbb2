"""`requirements.py NAME...` prints requirements from pyproject.toml, so that pip can install them alone.

A name is `build`, `run`, or that of an extra such as `test`.
"""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
project = settings["project"]
lists = {"build": settings["build-system"]["requires"], "run": project["dependencies"]}
lists |= project["optional-dependencies"]
for name in sys.argv[1:]:
    print(*lists[name], sep="\n")
