"""The job: plan shards, score and stage them, verify the samples, commit."""
