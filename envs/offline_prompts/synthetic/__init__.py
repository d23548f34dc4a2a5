"""The synthetic benchmark: vectors stand for users, queries, prompts and sentences."""
