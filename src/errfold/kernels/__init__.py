"""Compiled loops over numbers and group indices. They do not depend on metrics or input formats."""
