"""The kinds of tokenizer, and how one is chosen, trained and recorded."""
