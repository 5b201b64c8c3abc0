"""The `hf-dihcl` command, with one module for each subcommand."""
