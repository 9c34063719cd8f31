"""Labels: their values, factorization, order and equality."""
