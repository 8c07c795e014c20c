"""The `extract` command: creates, resumes, updates or repairs a store from a dataset."""
