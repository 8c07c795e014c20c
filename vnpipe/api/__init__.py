"""The public Python calls, one for each command. Heavy libraries are imported on first use."""
