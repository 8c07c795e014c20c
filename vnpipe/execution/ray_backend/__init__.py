"""Running tasks on Ray. Importing these modules does not import Ray."""
