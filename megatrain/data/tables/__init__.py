"""Tables for finetuning: their formats, headers, columns and labels."""
