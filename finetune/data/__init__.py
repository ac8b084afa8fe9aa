"""From files to steps: read, recognise, tokenize, store, batch, schedule. Knows no model and no process group."""
