"""Train a jet generator. The entry point is `pipeline.train_jets`."""
