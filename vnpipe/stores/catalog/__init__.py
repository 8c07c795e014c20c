"""A store's metadata: recipe, feature schema, clip records and their serialization."""
