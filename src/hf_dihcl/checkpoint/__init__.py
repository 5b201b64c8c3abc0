"""The stored format, its migrations and dataset fingerprints."""
