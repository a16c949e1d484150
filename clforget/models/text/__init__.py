"""From texts, prompts and conversations to batches of tokens."""
