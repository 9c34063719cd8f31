"""The names of errfold's contenders, with their labels in reports."""

# Other libraries that compute the same metrics.
PEERS = {
    "numpy": "NumPy",
    "chunked_numpy": "NumPy in chunks",
    "threaded_numpy": "NumPy on threads",
    "jax": "JAX",
    "fused_jax": "JAX in one reduction",
    "polars": "Polars",
    "polars_in_memory": "Polars' in-memory engine",
    "duckdb": "DuckDB",
    "pandas": "pandas",
    "sklearn": "scikit-learn",
    "utilsforecast": "utilsforecast",
    "properscoring": "properscoring",
    "scoringrules": "scoringrules",
    "scores": "scores",
    "xskillscore": "xskillscore",
    "numpy_script": "a NumPy script",
    "polars_script": "a Polars script",
    "dask_array": "dask.array",
    "dask_blocks": "NumPy on Dask's blocks",
}

# Lower bounds, and errfold itself on a simpler form of the input.
REFERENCES = {
    "read_floor": "the read floor",
    "numba_loop": "a hand-written loop",
    "in_memory": "one call in memory",
    "one_thread": "one thread in memory",
    "paired_arrays": "paired arrays",
    "integer_labels": "ready integer labels",
    "scores_only": "the scores alone",
    "serial_read": "reading only",
    "threaded_read": "reading on threads",
    "numba_script": "a trivial Numba script",
}

LABELS = {"errfold": "errfold", **PEERS, **REFERENCES}

# These compute no metrics. If a case has only these, `prepare_expected` gives its expected scores.
UNCHECKED = {"read_floor", "serial_read", "threaded_read", "numba_script"}
