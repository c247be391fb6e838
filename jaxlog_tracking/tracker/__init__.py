"""The wiring between trees, buffers and backends."""
