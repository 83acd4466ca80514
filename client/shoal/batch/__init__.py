"""`shoal batch`: a file of prompts in, a file of answers out. docs/batch.md defines both."""
