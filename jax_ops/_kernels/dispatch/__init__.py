"""The one primitive behind every job, and its routing and sharding."""
