"""Programs that hold a model and its cache, and run without this library."""
