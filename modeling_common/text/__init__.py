"""Tokenizer, chat templates and streamers."""
