"""General matrix products for every shape and stride."""
