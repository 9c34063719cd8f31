"""The default metrics of two memory-mapped .npy files."""

import sys

import numpy as np

import errfold as ef

y, p = (np.load(path, mmap_mode="r") for path in sys.argv[1:])
print(*ef.evaluate(y, p).values())
