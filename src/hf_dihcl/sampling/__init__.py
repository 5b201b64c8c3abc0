"""Policies that choose which rows to train on."""
