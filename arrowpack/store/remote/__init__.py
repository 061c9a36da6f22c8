"""Files behind URLs: retries, folders, and tokens by range request."""
