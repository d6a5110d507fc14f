"""From prompts and conversations to checked requests."""
