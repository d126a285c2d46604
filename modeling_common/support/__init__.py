"""Small helpers that every floor uses."""
