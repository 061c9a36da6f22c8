"""The corpus at rest: Parquet shards, their manifest, and views that map them."""
