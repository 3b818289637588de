"""From users' tables and matrices to feature values: names, casts, nulls and category levels."""
