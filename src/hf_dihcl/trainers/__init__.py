"""Each trainer beside its config, over one adapter to `transformers.Trainer`."""
