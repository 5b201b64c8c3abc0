"""Per-row hardness, label issue scores and their history."""
