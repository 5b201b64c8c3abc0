"""Per-row losses from the training forward pass, and per-row weights on its gradient."""
