"""Which tokens a request allows next: by a grammar, `allowed_token_ids` or `bad_words`."""
