"""Prints as requirements the wheel, its extras for Python 3.15, and the lowest NumPy and Numba."""

import re
import sys
import tomllib
from pathlib import Path

text = (Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8")
project = tomllib.loads(text)["project"]
extras = project["optional-dependencies"].keys() - {"cuda", "hdf5", "dev", "bench"}
print(f"{sys.argv[1]}[{','.join(sorted(extras))}]")
needs = "\n".join(project["dependencies"])
for name in ("numpy", "numba"):
    (lowest,) = re.findall(rf"^{name}\b.*>=\s*([\d.]+)", needs, re.MULTILINE)
    print(f"{name}=={lowest}")
