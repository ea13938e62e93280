"""Pick the choice that the language model finds likeliest after the text."""
