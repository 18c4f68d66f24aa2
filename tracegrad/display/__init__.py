"""What notebooks and terminals show. It uses no script and no outside resource, and users' names stay text."""
