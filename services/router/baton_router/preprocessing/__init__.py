"""Parsing, templating, tokenizing and compiling cannot be interrupted, so they run in processes that can be killed."""
