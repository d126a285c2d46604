"""The one unchecked call from tokens to logits, and its replay."""
