"""Settings: the schema, and how flags, YAML and keywords become it. Nothing here imports torch."""
