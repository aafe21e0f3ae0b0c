"""What every model is built from: the `Model` and `Stage` classes, settings, session state and sampling."""
