"""One module per built-in `--config.model.kind`. Each defines a class named `Model`."""
