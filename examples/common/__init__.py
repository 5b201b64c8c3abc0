"""Modules shared by the example scripts."""
