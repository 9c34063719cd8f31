"""Bias, MAE, RMSE and SMAPE of two memory-mapped .npy files, in chunks that fit in cache."""

import sys

import numpy as np

CHUNK_SIZE = 1 << 16

y, p = (np.asarray(np.load(path, mmap_mode="r")) for path in sys.argv[1:])
sums = np.zeros(4)
for start in range(0, len(y), CHUNK_SIZE):
    y_chunk, p_chunk = y[start : start + CHUNK_SIZE], p[start : start + CHUNK_SIZE]
    error = y_chunk - p_chunk
    absolute = abs(error)
    ratio = absolute / (abs(y_chunk) + abs(p_chunk))
    sums += error.sum(), absolute.sum(), np.einsum("i,i", error, error), ratio.sum()
bias, mae, mse, smape = sums / len(y)
print(bias, mae, mse**0.5, 100 * smape)
