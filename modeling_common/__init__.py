"""Everything that is not architecture. Internal: the public API is what `fa_models` exports."""
