"""Give one text, or a pair, a class: by an output layer of its own, or by the word that fills a pattern's blank."""
