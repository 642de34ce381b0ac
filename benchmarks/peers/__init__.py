"""The benchmark jobs, implemented with other libraries. No module here imports JAX."""
