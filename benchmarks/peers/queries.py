"""Polars and DuckDB queries on a table with the column `y` and a column for each model."""

import polars as pl


def build_polars_query(frame, metrics, models=("p",), by=(), omit_nan=False):
    y, query, expressions = pl.col("y"), frame.lazy(), []
    if "wrmse_closest" in metrics:
        query = query.with_row_index("row")
    if omit_nan:
        query = query.filter(y.is_not_nan())
    for model in models:
        p = pl.col(model)
        absolute, square = (y - p).abs(), (y - p) * (y - p)
        lagged_mean = square.mean() * (pl.len() - 1) - (square * pl.col("row")).mean()
        formulas = {
            "bias": (y - p).mean(),
            "mae": absolute.mean(),
            "rmse": square.mean().sqrt(),
            "smape": 100 * (absolute / (y.abs() + p.abs() + 1e-30)).mean(),  # faster than fill_nan
            "medae": absolute.median(),
            "wrmse_closest": (lagged_mean / pl.len()).sqrt(),
        }
        expressions += [formulas[metric].alias(f"{metric} {model}") for metric in metrics]
    return query.group_by(by).agg(expressions) if by else query.select(expressions)


def build_sql_query(table, metrics, models=("p",), by=()):
    formulas = {
        "bias": "avg(y - {p})",
        "mae": "avg(abs(y - {p}))",
        "rmse": "sqrt(avg((y - {p}) * (y - {p})))",
        "smape": "100 * avg(abs(y - {p}) / (abs(y) + abs({p}) + 1e-30))",
        "wrmse_closest": "sqrt((avg((y - {p}) * (y - {p})) * (count(*) - 1) "
        "- avg((y - {p}) * (y - {p}) * rowid)) / count(*))",
    }
    expressions = []
    for model in models:
        expressions += [formulas[metric].format(p=model) for metric in metrics]
    return format_select(expressions, table, by)


def format_select(expressions, table, by):
    query = f"select {', '.join([*by, *expressions])} from {table}"
    return f"{query} group by {', '.join(by)}" if by else query


def prepare_duckdb_query(sql, frame=None):
    """Return a call that runs `sql`. `frame` is first copied into the native table `pairs`."""
    import duckdb

    connection = duckdb.connect()
    if frame is not None:
        connection.register("frame", frame.to_arrow())
        connection.execute("create table pairs as select * from frame")
        connection.unregister("frame")
    return lambda: connection.sql(sql).to_arrow_table()
