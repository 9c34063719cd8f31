"""Workloads: the input of a case, and each contender's call on it.

The method `prepare_NAME` does the untimed setup of contender NAME and returns the call to time.
`prepare_errfold` passes its keyword arguments, such as `threads`, to errfold where the API takes
them. A peer's library is imported in its method, so that `compare.py` starts quickly.
"""
