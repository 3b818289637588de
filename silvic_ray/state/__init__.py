"""The versioned records that a run stores, and the lease that lets it write."""
