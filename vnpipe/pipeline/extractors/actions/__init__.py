"""`action_embeddings`: for every 2 seconds, where people move most erratically and what they do."""
