"""From rows to examples: which columns say what. Knows no tokenizer."""
